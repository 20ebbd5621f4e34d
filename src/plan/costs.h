#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "plan/balance.h"
#include "plan/plan.h"
#include "plan/sizes.h"

namespace epweave {

struct Workload {
  std::int64_t tokens = 4096;  // That one rank dispatches in a step.
  std::int64_t gpus_per_node = 8;
  std::optional<std::int64_t> memory;
  bool inference = false;
  bool shard_dense = false;  // As FSDP does, over dp x cp.
};

// In bytes. Memory is that of the fullest rank, and traffic the mean of all ranks for one step.
struct Costs {
  std::int64_t ep = 1;
  std::int64_t weights = 0;
  std::int64_t gradients = 0;
  std::int64_t optimizer = 0;
  std::int64_t buffers = 0;
  std::int64_t exchange_sent = 0;             // Rows to and from experts, and their gradients.
  std::int64_t sync_sent = 0;                 // Weights' gradients, and sharded dense weights.
  std::int64_t off_node = 0;                  // Of both.
  std::vector<std::int64_t> weights_by_rank;  // Within the expert group of the fullest stage.
  std::optional<bool> fits;

  [[nodiscard]] std::int64_t memory() const { return weights + gradients + optimizer + buffers; }
  [[nodiscard]] std::int64_t sent() const { return exchange_sent + sync_sent; }
};

// `owners` has one entry for each block. Routing is taken to be balanced.
Costs estimate_costs(const ModelSizes& model, const ParallelDims& dims, const Workload& workload,
                     const std::vector<Owners>& owners);

}  // namespace epweave
