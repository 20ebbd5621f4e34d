#pragma once

#include <string>
#include <vector>

#include "contract/block.h"
#include "rewrite/layout.h"
#include "rewrite/statement_printer.h"

namespace epweave {

// The statement under `root` that has this span.
const Node& statement_at(const Node& root, Span span);

// Prints parts of one method. What the method does with ranks of its own must stay dormant.
class GuardedPrinter : public StatementPrinter {
 public:
  GuardedPrinter(const SourceIndex& index, const FunctionInfo& method,
                 const MethodContract& contract, const Layout& layout)
      : StatementPrinter(index, layout.unit, layout.newline),
        method_(method),
        contract_(contract),
        layout_(layout) {}

 protected:
  void print(const Node& statement, const std::string& indent) override;
  void guard(const Node& statement, const std::string& indent);
  void call_line(const std::string& indent, const std::string& head,
                 const std::vector<std::string>& arguments, const std::string& comment);
  void substitute_text(Span span, std::string text);

  [[nodiscard]] const FunctionInfo& method() const { return method_; }
  [[nodiscard]] const MethodContract& contract() const { return contract_; }
  [[nodiscard]] const Layout& layout() const { return layout_; }

 private:
  const FunctionInfo& method_;
  const MethodContract& contract_;
  const Layout& layout_;
};

// A function that an expert's owner runs.
struct ExpertFunction {
  std::string name;
  const ExpertCode* code = nullptr;
  bool is_inline = false;  // It takes the block as its first argument.
};

std::string print_expert_code(const SourceIndex& index, const FunctionInfo& method,
                              const MethodContract& contract, const Layout& layout,
                              const ExpertFunction& function, const std::string& indent);

}  // namespace epweave
