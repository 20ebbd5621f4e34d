#pragma once

#include <vector>

#include "contract/block.h"
#include "match/proof/halves.h"

namespace epweave {

// Throws Refusal unless each hazard is a running offset, and every variable that outlives the loop
// is left with the value that it had before.
void check_hazards(const Halves& halves, const Flow& flow, const std::vector<Hazard>& hazards);

// The variables to carry from the first half to the second at this cut, in order of first use.
// Throws Refusal if one of them cannot be carried.
std::vector<KeptValue> kept_values(const Halves& halves, const Cut& cut, const Flow& flow,
                                   const std::vector<Hazard>& hazards);

}  // namespace epweave
