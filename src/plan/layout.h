#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "plan/plan.h"

namespace epweave {

// What the user gave. The rest is derived or chosen.
struct LayoutRequest {
  std::optional<std::int64_t> world_size, ep, tp, cp, pp, dp;
  bool sequence_parallel = false;
  bool loss_parallel = false;
};

// With an `ep` of 1 if none was given. Throws Error, offering the nearest possible layouts.
ParallelDims resolve_layout(const LayoutRequest& request);

// Ascending.
std::vector<std::int64_t> divisors_of(std::int64_t number);

}  // namespace epweave
