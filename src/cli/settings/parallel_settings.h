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
  std::optional<std::int64_t> gpus_per_node, tokens;
  std::string memory, dtype;
  bool inference = false;
  bool shard_dense = false;

  // Takes from `other` whatever is not set here.
  void fill_from(const ParallelSettings& other);
};

inline const std::vector<std::string>& planned_dtypes() {
  static const std::vector<std::string> names{"float64", "float32", "bfloat16", "float16"};
  return names;
}

// From epweave's table. Throws Error.
std::optional<ParallelSettings> read_parallel_settings(const SettingsTable& settings);

}  // namespace epweave
