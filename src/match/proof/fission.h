#pragma once

#include "contract/block.h"
#include "match/proof/expert_calls.h"

namespace epweave {

struct Fission {
  const Node* whole = nullptr;  // The loop or comprehension.
  std::vector<const ExpertCall*> calls;
  std::variant<SplitLoop, SplitComprehension> site;
  bool needs_rounds = false;  // Format 1 cannot say it.
};

// Proves that the loop around `call` can run all that precedes the call, for every iteration,
// before any of what follows it. `calls` are all of the method's, and `obstacles` its other
// exchanges. Throws Refusal.
Fission split_at(const ExpertCall& call, const MethodCalls& calls,
                 const std::vector<const Node*>& obstacles, const Flow& flow,
                 const ClassContext& context);

}  // namespace epweave
