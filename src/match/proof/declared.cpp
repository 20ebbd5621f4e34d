#include "match/proof/declared.h"

#include <algorithm>

#include "contract/error.h"
#include "syntax/nodes.h"

namespace epweave {

BlockContract declared_block(const ClassInfo& info, std::vector<BoundModule> modules,
                             std::vector<std::string> experts) {
  const FunctionInfo* forward = info.method("forward");
  if (forward == nullptr || forward->receiver.empty()) {
    throw Refusal(codes::kNoForward, info.definition->name_span.begin,
                  "the class defines no `forward` of its own");
  }
  const std::size_t at = forward->node->span.begin;
  if (forward->node->shape.starts_with("async") ||
      !find_in_scope(forward->body(), {"yield"}).empty()) {
    throw Refusal(codes::kMethodShape, at, "`forward` is a coroutine or generator");
  }
  // Without a compute function the original runs, and it needs all the experts.
  const bool computes = std::ranges::any_of(modules, [](const BoundModule& bound) {
    return bound.contract.form() == RegionKind::kRegion;
  });
  if (!computes || experts.empty()) experts = {""};
  MethodContract method;
  method.name = forward->name;
  method.offset = at;
  for (std::string& attribute : experts) {
    method.regions.push_back({computes ? RegionKind::kRegion : RegionKind::kGeneric,
                              std::move(attribute), "declared", at, WholeMethod{}});
  }
  return {{std::move(method)}, std::move(modules)};
}

}  // namespace epweave
