#pragma once

#include <optional>
#include <vector>

#include "contract/block.h"
#include "match/flow/context.h"

// Finds the stretch of a method that computes with experts' layers or weights, to be sent to them.
namespace epweave {

struct CodeExtent {
  std::vector<const Node*> statements;
  const Node* result = nullptr;  // An expression in the next statement, or null.
  std::string_view variable;     // Else, the one variable that the statements leave.

  [[nodiscard]] std::vector<const Node*> parts() const;
};

// The shortest stretch that holds all `weights`, and yields one value that is no weight itself.
std::optional<CodeExtent> extent_around(const std::vector<const Node*>& weights, const Flow& flow,
                                        const ClassContext& context, bool may_end_in_variable);

struct MemberCode {
  ExpertCode code;
  std::vector<const Node*> operands;  // The inputs that are no members.
};

// For single members. They, and every largest expression that needs none of them, are the inputs.
std::optional<MemberCode> code_of_members(const CodeExtent& extent,
                                          const std::vector<const Node*>& members, const Flow& flow,
                                          const ClassContext& context);

// For whole stacks. The inputs are the variables that it reads, which must be tensors.
std::optional<ExpertCode> code_of_stacks(const CodeExtent& extent, const Flow& flow,
                                         const ClassContext& context);

}  // namespace epweave
