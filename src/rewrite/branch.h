#pragma once

#include <string>

#include "contract/block.h"
#include "syntax/source_index.h"

namespace epweave {

// How a method is laid out, so that its wrapper matches.
struct Layout {
  std::string body_indent;
  std::string unit;
  std::string newline;
  std::size_t width = 0;
};

Layout layout_of(const SourceIndex& index, const FunctionInfo& function);

// The body of `if self.ep_enable:`: the method's statements with each region replaced.
std::string print_branch(const SourceIndex& index, const FunctionInfo& method,
                         const MethodContract& contract, const Layout& layout);

}  // namespace epweave
