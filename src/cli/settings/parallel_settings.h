#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "cli/settings/settings_table.h"
#include "plan/layout.h"

namespace epweave {

// [tool.epweave.parallel], or the flags of `epweave plan` that have the same names.
struct ParallelSettings {
  LayoutRequest layout;
  std::optional<std::int64_t> gpus_per_node, tokens, sequence_length, cached_tokens, lora_rank;
  std::string memory, dtype, precision, recompute, optimizer, attention, quantize_experts;
  bool inference = false;
  bool shard_dense = false;
  bool shard_experts = false;
  bool accumulate = false;
  bool reference_model = false;

  // Takes from `other` whatever is not set here.
  void fill_from(ParallelSettings other);
};

// The values that a key may have, or none if it is no such key.
std::vector<std::string> planning_choices(std::string_view key);

// From epweave's table. Throws Error.
std::optional<ParallelSettings> read_parallel_settings(const SettingsTable& settings);

}  // namespace epweave
