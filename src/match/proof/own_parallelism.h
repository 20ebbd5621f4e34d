#pragma once

#include <vector>

#include "match/proof/expert_calls.h"

namespace epweave {

// The first statement of each branch in which the method moves tokens between ranks by itself.
// Throws Refusal if it always does.
std::vector<Span> own_exchanges(const std::vector<CandidateUse>& uses, const Flow& flow,
                                const ClassContext& context);

}  // namespace epweave
