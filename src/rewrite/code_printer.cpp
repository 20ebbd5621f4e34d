#include "rewrite/code_printer.h"

#include <algorithm>

#include "text/strings.h"

namespace epweave {
namespace {

class CodePrinter : public GuardedPrinter {
 public:
  using GuardedPrinter::GuardedPrinter;

  void run(const std::string& name, const ExpertCode& code, bool takes_receiver,
           const std::string& indent) {
    std::vector<std::string> parameters;
    if (takes_receiver) parameters.emplace_back(method().receiver);
    for (const ExpertCode::Input& input : code.inputs) {
      parameters.push_back(input.name);
      for (const Span use : input.uses) substitute_text(use, input.name);
    }
    call_line(indent, "def " + name, parameters, ":");
    const std::string inner = indent + unit();
    for (const Span span : code.statements) print(statement_at(method().body(), span), inner);
    const std::string result = code.variable.empty() ? render(code.result, inner) : code.variable;
    const bool breaks = result.find_first_of("\r\n") != std::string::npos;
    line(inner, breaks ? concat("return (", result, ')') : "return " + result);
    line({}, {});
  }
};

}  // namespace

const Node& statement_at(const Node& root, Span span) {
  return *find_node(root, [&](const Node& node) {
    return node.span == span && &node != &root && node.parent->is("block");
  });
}

void GuardedPrinter::print(const Node& statement, const std::string& indent) {
  guard(statement, indent);
  copy(statement, indent);
}

void GuardedPrinter::guard(const Node& statement, const std::string& indent) {
  if (std::ranges::find(contract_.own_exchanges, statement.span) == contract_.own_exchanges.end())
    return;
  call_line(indent, "raise RuntimeError",
            {concat("f\"{type(", method_.receiver,
                    ").__name__}: turn off its own EP to use epweave's\"")},
            {});
}

void GuardedPrinter::call_line(const std::string& indent, const std::string& head,
                               const std::vector<std::string>& arguments,
                               const std::string& comment) {
  line(indent, layout_.call(indent, head, arguments) + comment);
}

void GuardedPrinter::substitute_text(Span span, std::string text) {
  substitute(span, [text = std::move(text)](const std::string&) { return text; });
}

std::string print_expert_code(const SourceIndex& index, const FunctionInfo& method,
                              const MethodContract& contract, const Layout& layout,
                              const ExpertFunction& function, const std::string& indent) {
  CodePrinter printer(index, method, contract, layout);
  printer.run(function.name, *function.code, function.is_inline, indent);
  return printer.output();
}

}  // namespace epweave
