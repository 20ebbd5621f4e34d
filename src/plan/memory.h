#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "plan/plan.h"
#include "plan/sizes.h"
#include "plan/workload.h"

namespace epweave {

// The bytes of live tensors at one moment of a step.
struct Memory {
  std::string_view moment;
  double weights = 0;
  double gradients = 0;
  double optimizer = 0;    // Its state, and in its step its temporary copy.
  double activations = 0;  // Kept for the backward pass.
  double logits = 0;
  double buffers = 0;   // Of the layer that is running, with its exchange.
  double gathered = 0;  // Whole copies of sharded weights and of their gradients, and casts.
  double kv_cache = 0;

  [[nodiscard]] std::vector<std::pair<std::string_view, double>> parts() const;
  [[nodiscard]] double total() const;
};

// What a layout gives one rank of a layer's routed experts.
struct ExpertShare {
  double bytes = 0;  // Before they are quantised, or sharded over replicas.
  double adapted_width = 0;
  double kept = 0;     // Bytes kept for the backward pass.
  double passing = 0;  // The most that is live besides, while the block runs.
  double buffers = 0;  // What the exchange sends and receives.
};

// What becomes of some of a model's weights under a workload. Sizes are in bytes.
struct Holding {
  double plain = 0;      // The weights themselves and their adapters.
  double quantised = 0;  // In place of the weights themselves.
  double copies = 1;     // Two with a reference model.
  double trained = 0;    // The part of `plain` that has gradients.
  double trained_count = 0;

  // FSDP2 leaves quantised weights whole.
  [[nodiscard]] double held(std::int64_t shards) const {
    return copies * (plain / static_cast<double>(shards) + quantised);
  }
};

Holding holding_of(const ModelSizes& model, const Workload& workload, double bytes,
                   double adapted_width, bool is_experts);

struct StageMemory {
  Memory peak;
  Memory most;  // Each part at its largest.
};

// The bytes of an element of activations, and of the rows that travel.
double compute_bytes(const ModelSizes& model, const Workload& workload);

// Adds a block whose experts on this rank run on `rows` rows.
void add_activations(const ModelSizes& model, const SizedBlock& sized, const Workload& workload,
                     double rows, ExpertShare& share);

// Follows a step through one pipeline stage. `experts` has an entry for each layer of the model.
StageMemory stage_memory(const ModelSizes& model, const ParallelDims& dims,
                         const Workload& workload, const std::vector<ExpertShare>& experts,
                         std::int64_t stage);

// Stages have equal numbers of layers.
inline std::int64_t first_layer(const ModelSizes& model, std::int64_t stage, std::int64_t stages) {
  return (stage * std::ssize(model.layers) + stages - 1) / stages;
}

}  // namespace epweave
