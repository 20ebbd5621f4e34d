#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace epweave {

// How the model will be run. The choices that are words have the values of their flags.
struct Workload {
  std::int64_t tokens = 4096;  // That one rank dispatches in a forward pass.
  std::optional<std::int64_t> sequence_length;
  std::optional<std::int64_t> cached_tokens;
  std::int64_t gpus_per_node = 8;
  std::optional<std::int64_t> memory;
  std::string optimizer = "adamw";
  std::string expert_format;   // What frozen experts are quantised to, if anything.
  std::int64_t lora_rank = 0;  // If there is one, only adapters are trained.
  bool reference_model = false;
  bool inference = false;
  bool shard_dense = false;    // As FSDP2 does, over dp x cp.
  bool shard_experts = false;  // Likewise, over their replicas.
  bool mixed = false;          // It computes in 16 bits, whatever the weights have.
  bool recompute = false;
  bool accumulate = false;  // Gradients are still there when the next forward pass starts.
  bool eager_attention = false;
};

}  // namespace epweave
