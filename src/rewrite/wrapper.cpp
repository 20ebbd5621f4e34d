#include "rewrite/wrapper.h"

#include "contract/error.h"
#include "rewrite/statement_printer.h"
#include "syntax/encoding.h"
#include "text/strings.h"

namespace epweave {
namespace {

// The original's `def` line or lines under the public name, ending in a line end.
std::string signature(const SourceIndex& index, const FunctionInfo& function,
                      const Layout& layout) {
  const Definition& definition = *function.definition;
  const LogicalLine& line = index.lines()[definition.header_line];
  const bool one_line = definition.end_line == definition.header_line + 1;
  const std::size_t end = one_line ? header_end(index, function.body()) : line.whole.end;
  return concat(index.indent_of(line),
                Span{line.code.begin, definition.name_span.begin}.of(index.source()), function.name,
                Span{definition.name_span.end, end}.of(index.source()),
                one_line ? layout.newline : "");
}

FunctionForm parse_wrapper(const SourceIndex& index, const FunctionInfo& function,
                           const std::string& text) {
  const bool indented = !index.indent_of(index.lines()[function.definition->header_line]).empty();
  const std::string file =
      concat("# coding: ", declared_encoding(index.source()), indented ? "\nif 1:\n" : "\n", text);
  try {
    const SourceIndex alone(file);
    return form_of(alone, alone.function_info(alone.definitions().front()));
  } catch (const SourceError& error) {
    throw Refusal(error.code() == codes::kLimit ? codes::kLimit : codes::kSelfCheck,
                  function.node->span.begin, concat("in the generated wrapper, ", error.what()));
  }
}

}  // namespace

Wrapper make_wrapper(const SourceIndex& index, const FunctionInfo& function, const Layout& layout,
                     const WrapperParts& parts) {
  const std::string& indent = layout.body_indent;
  StatementPrinter docstring(index, layout.unit, layout.newline);
  if (function.docstring != nullptr) docstring.copy(*function.docstring, indent);
  const std::string head = signature(index, function, layout) + docstring.output();
  const std::string body =
      concat(indent, "if ", parts.condition, ':', layout.newline, parts.branch, indent,
             layout.call(indent, "return " + parts.fallback, parts.arguments), layout.newline);
  Wrapper wrapper;
  wrapper.form = parse_wrapper(index, function, head + body);
  wrapper.text =
      concat(head, indent, marker_text(parts.original, wrapper.form), layout.newline, body);
  return wrapper;
}

std::vector<std::string> forwarded_arguments(const FunctionInfo& function, std::size_t skipped) {
  std::vector<std::string> arguments;
  for (std::size_t i = skipped; i < function.parameters.size(); ++i) {
    const std::string_view name = function.parameters[i].name->text;
    switch (function.parameters[i].kind) {
      case Parameter::Kind::kPositional:
        arguments.emplace_back(name);
        break;
      case Parameter::Kind::kVarPositional:
        arguments.push_back(concat('*', name));
        break;
      case Parameter::Kind::kKeywordOnly:
        arguments.push_back(concat(name, '=', name));
        break;
      case Parameter::Kind::kVarKeyword:
        arguments.push_back(concat("**", name));
        break;
    }
  }
  return arguments;
}

}  // namespace epweave
