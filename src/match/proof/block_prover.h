#pragma once

#include <vector>

#include "contract/block.h"
#include "match/proof/expert_calls.h"

namespace epweave {

// Turns the sets that rules found into regions, having accounted for every use of them that a
// forward pass can reach. Where tokens cannot be sent, the block is gathered. Throws Refusal.
BlockContract prove_block(const ClassInfo& info, const std::vector<Candidate>& candidates,
                          const ClassContext& context);

}  // namespace epweave
