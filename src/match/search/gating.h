#pragma once

#include <string_view>

#include "match/proof/members.h"

namespace epweave {

// What the output of a gate does with the set's members: "selects", "weighs", or nothing. It goes
// by names and not by paths, since it only finds candidates, which are then proved like any other.
std::string_view role_of_gate(const ExpertSet& set, const ClassContext& context);

}  // namespace epweave
