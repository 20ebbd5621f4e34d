#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "plan/balance.h"
#include "plan/memory.h"

namespace epweave {

// In bytes. Memory is that of the fullest rank, and traffic the mean of all ranks for one step.
struct Costs {
  ParallelDims dims;
  bool is_sharded = false;
  StageMemory memory;
  std::int64_t exchange_sent = 0;             // Rows to and from experts, and their gradients.
  std::int64_t sync_sent = 0;                 // Weights' gradients, and sharded dense weights.
  std::int64_t off_node = 0;                  // Of both.
  std::vector<std::int64_t> weights_by_rank;  // Within the expert group of the fullest stage.
  std::optional<bool> fits;

  [[nodiscard]] std::int64_t peak() const;
  [[nodiscard]] std::int64_t sent() const { return exchange_sent + sync_sent; }
};

struct BlockPlacement {
  Owners owners;
  double imbalance = 1.1;  // As measured, or else what even a well-balanced router gives.
};

// `placements` has one entry for each block.
Costs estimate_costs(const ModelSizes& model, const ParallelDims& dims, const Workload& workload,
                     const std::vector<BlockPlacement>& placements);

std::int64_t whole_bytes(double bytes);

}  // namespace epweave
