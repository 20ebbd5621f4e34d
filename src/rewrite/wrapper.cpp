#include "rewrite/wrapper.h"

#include <array>

#include "contract/error.h"
#include "rewrite/source_format.h"
#include "rewrite/statement_printer.h"
#include "syntax/nodes.h"
#include "syntax/scopes.h"
#include "text/strings.h"
#include "text/word_search.h"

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

bool is_typed(const Node* annotation) {
  return annotation != nullptr && annotation->text != "Any" && !annotation->text.ends_with(".Any");
}

// So that the branch costs nothing in coverage, or under mypy's strictest settings.
void add_pragmas(Draft& draft, const SourceIndex& file, const FunctionInfo& function,
                 const WrapperParts& parts) {
  const bool typed_result = is_typed(function.node->find("return_type"));
  const bool unknown_boundary =
      !parts.class_has_header && is_typed(function.parameters.front().node->find("type"));
  const std::string_view returns_any =
      typed_result && uses_torchscript(file) ? pragmas::kScriptedReturnsAny : pragmas::kReturnsAny;
  draft.add(draft.lines()[function.docstring != nullptr ? 2 : 1], pragmas::kNoCover);
  for (const LogicalLine& line : draft.lines().subspan(1)) {
    const std::string_view code = line.code.of(draft.index().masked());
    const auto has = [&](std::string_view part) {
      return code.find(part) != std::string_view::npos;
    };
    if (unknown_boundary && has(format::kBoundary)) draft.add(line, pragmas::kUnknownBoundary);
    const bool is_boundarys =
        has(".finish(") || has(".declared(") || has(".stepwise(") || has(".gathered(");
    if (typed_result && code.starts_with("return ") && is_boundarys) draft.add(line, returns_any);
  }
}

// A name that lost its binding when code was moved would silently read a global instead.
void check_names(const FunctionInfo& wrapper, const FunctionInfo& function,
                 const WrapperParts& parts) {
  const auto before = free_names(function.body());
  const auto fail = [&](std::string_view name) {
    throw Refusal(codes::kSelfCheck, function.node->span.begin,
                  concat("in the generated wrapper, `", name, "` would mean something else"));
  };
  for (const std::string_view name : free_names(wrapper.body())) {
    if (!before.contains(name) &&
        !is_one_of(name, {"getattr", "type", "RuntimeError", parts.original})) {
      fail(name);
    }
  }
  const Scope own(*function.node);
  for (const Node* made :
       wrapper.body().children[wrapper.docstring != nullptr ? 1 : 0]->get("consequence").children) {
    if (!made->is("function_definition") || own.binds(made->get("name").text)) continue;
    walk(made->get("body"), [&](const Node& node) {
      if (is_variable(node) && scope_binding(node) == wrapper.node) fail(node.text);
      return true;
    });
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
  try {
    Draft draft(index, head + body);
    const SourceIndex& alone = draft.index();
    Wrapper wrapper;
    const FunctionInfo& parsed = alone.function_info(alone.definitions().front());
    check_names(parsed, function, parts);
    wrapper.form = form_of(alone, parsed);
    wrapper.marker = marker_text(parts.original, wrapper.form);
    add_pragmas(draft, index, function, parts);
    wrapper.text = draft.text().insert(head.size(), concat(indent, wrapper.marker, layout.newline));
    return wrapper;
  } catch (const SourceError& error) {
    throw Refusal(error.code() == codes::kLimit ? codes::kLimit : codes::kSelfCheck,
                  function.node->span.begin, concat("in the generated wrapper, ", error.what()));
  }
}

bool uses_torchscript(const SourceIndex& index) {
  static const std::array<std::string, 2> signs{"jit.script", "ScriptModule"};
  return WordFinder(index.masked()).finds_any(signs);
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
