#pragma once

#include <string>
#include <string_view>

#include "rewrite/fingerprint.h"
#include "rewrite/layout.h"

namespace epweave {

struct Wrapper {
  std::string text;  // Whole lines, from `def` on. The decorators stay where they are, above it.
  std::string marker;
  FunctionForm form;  // Without epweave's own comments for tools, which earlier releases lacked.
};

// The parts of a wrapper that differ between a method and a function bound to an instance.
struct WrapperParts {
  std::string original;   // The new name of the original.
  std::string condition;  // self.ep_enable
  std::string branch;     // Whole lines.
  std::string fallback;   // self._forward_impl
  std::vector<std::string> arguments;
  bool class_has_header = true;  // Which tells type checkers of the boundary.
};

Wrapper make_wrapper(const SourceIndex& index, const FunctionInfo& function, const Layout& layout,
                     const WrapperParts& parts);

bool uses_torchscript(const SourceIndex& index);

// The arguments that pass on every parameter but the first `skipped`.
std::vector<std::string> forwarded_arguments(const FunctionInfo& function, std::size_t skipped);

}  // namespace epweave
