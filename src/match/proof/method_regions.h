#pragma once

#include <vector>

#include "contract/block.h"
#include "match/proof/expert_calls.h"

namespace epweave {

// A place where a method hands over to another one that uses experts.
struct HelperUse {
  const Node* mention = nullptr;
  const CandidateUse* use = nullptr;  // The helper's.
  bool exchanges = false;             // The helper makes that exchange itself.
};

struct MethodUses {
  const Flow* flow = nullptr;
  const std::vector<CandidateUse>* own = nullptr;
  std::vector<HelperUse> helpers;
  bool needs_stand_ins = false;
};

// Decides how each use runs: batched where that is proved, and otherwise stepwise.
// `stacks_inline` says that the class's stacked weights are computed with as a whole.
MethodContract regions_of(const MethodUses& uses, const ClassContext& context, bool stacks_inline);

// The code that computes with the method's stacks of weights, if it can be sent to their owners.
std::optional<ExpertCode> inline_code(const std::vector<CandidateUse>& uses, const Flow& flow,
                                      const ClassContext& context);

// Whether the use is on a path that runs in place of a call of the experts, as a fused kernel does.
bool is_alternative_to_calls(const ExpertUse& use, const std::vector<CandidateUse>& uses);

}  // namespace epweave
