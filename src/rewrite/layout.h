#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "syntax/source_index.h"

namespace epweave {

// How a method is laid out, so that its wrapper matches.
struct Layout {
  std::string body_indent;
  std::string unit;
  std::string newline;
  std::size_t width = 0;

  // `head(arguments)` for a statement at `indent`, wrapped as black would if it is too long.
  [[nodiscard]] std::string call(std::string_view indent, std::string_view head,
                                 const std::vector<std::string>& arguments) const;
};

Layout layout_of(const SourceIndex& index, const FunctionInfo& function);

}  // namespace epweave
