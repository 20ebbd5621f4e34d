#pragma once

#include <string>

#include "contract/block.h"
#include "rewrite/layout.h"

namespace epweave {

// The body of `if self.ep_enable:`: the method's statements with each region replaced.
// `original` is the attribute that holds the original method.
std::string print_branch(const SourceIndex& index, const FunctionInfo& method,
                         const MethodContract& contract, const Layout& layout,
                         std::string_view original);

}  // namespace epweave
