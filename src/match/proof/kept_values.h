#pragma once

#include <vector>

#include "contract/block.h"
#include "match/proof/halves.h"

namespace epweave {

// The variables to carry from each first half to its second half, in order of first use. Throws
// Refusal if one of them cannot be carried, or would be left with another value than before.
std::vector<KeptValue> kept_values(const Halves& halves, const Flow& flow,
                                   const std::vector<Hazard>& hazards);

}  // namespace epweave
