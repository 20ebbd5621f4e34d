#pragma once

#include <cstdint>
#include <vector>

#include "schedule/config.h"

namespace epweave::schedule {

struct Replayed {
  std::uint64_t tasks = 0;  // Without terminators.
  std::uint64_t counters = 0;
};

// Runs every rank's queues together, given one config for each rank, in order. Throws Error unless
// every task runs once and every counter ends exactly at its threshold. Each queue runs strictly in
// order, which is the worst case: more workers can only run a task sooner.
Replayed replay(const std::vector<RuntimeConfig>& ranks);

}  // namespace epweave::schedule
