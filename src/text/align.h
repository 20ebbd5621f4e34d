#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "text/span.h"

namespace epweave {

// Items `before` of the old list became items `after` of the new one. Either may be empty.
struct Difference {
  Span before;
  Span after;
};

// In order, and in linear time. Items that occur once on each side anchor the comparison.
std::vector<Difference> differences(std::span<const std::string_view> before,
                                    std::span<const std::string_view> after);

}  // namespace epweave
