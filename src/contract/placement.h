#pragma once

#include <cstdint>

namespace epweave {

// The rank that holds an expert where no plan says otherwise: like experts are spread out, with
// neighbours together. The runtime's `Placement.even` is the same rule.
constexpr std::int64_t even_owner(std::int64_t expert, std::int64_t experts, std::int64_t ranks) {
  return expert * ranks / experts;
}

}  // namespace epweave
