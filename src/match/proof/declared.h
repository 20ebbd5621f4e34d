#pragma once

#include <string>
#include <vector>

#include "contract/block.h"
#include "syntax/source_index.h"

namespace epweave {

// The contract of a block whose whole `forward` is the boundary. There is nothing to prove: the
// user's function and placements say what happens. Throws Refusal.
BlockContract declared_block(const ClassInfo& info, std::vector<BoundModule> modules,
                             std::vector<std::string> experts);

}  // namespace epweave
