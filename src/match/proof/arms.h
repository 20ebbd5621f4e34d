#pragma once

#include <optional>

#include "match/proof/halves.h"

namespace epweave {

// Cuts every path through the body of the calls' loop: at its call, or, if it has none, where it
// parts from the others. So all that touches the results stays in order. None if some path could
// make two calls.
std::optional<Halves> cut_every_path(const Node& whole,
                                     const std::vector<const ExpertCall*>& calls);

}  // namespace epweave
