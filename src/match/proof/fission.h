#pragma once

#include "contract/block.h"
#include "match/flow/context.h"

namespace epweave {

struct Fission {
  const Node* whole = nullptr;  // The loop or comprehension.
  std::variant<SplitLoop, SplitComprehension> site;
};

// Proves that the loop around `call` can run all that precedes the call, for every iteration,
// before any of what follows it. `all_calls` are the method's expert calls. Throws Refusal.
Fission split_at(const Node& call, const std::vector<const Node*>& all_calls, const Flow& flow,
                 const ClassContext& context);

}  // namespace epweave
