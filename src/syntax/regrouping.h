#pragma once

#include <string_view>

#include "syntax/tree.h"

namespace epweave {

// The grammar lets `:=` and `as` bind more tightly than `if … else` and `lambda`, and Python does
// not. This moves such an operator, if `node` has one as a child, up to where Python has it.
// Children must come first.
void regroup(Node& node, std::string_view source);

}  // namespace epweave
