#pragma once

#include <cstdint>
#include <vector>

#include "plan/model_tree.h"

namespace epweave {

struct SizedBlock {
  TreeBlock block;
  std::vector<std::int64_t> expert_bytes;  // By expert.
  // Lengths of the runs of like experts. A second run lacks some weights, as identities do.
  std::vector<std::int64_t> runs;
  // The widths of the rows that go to the experts and come back, over all of the block's sets.
  std::int64_t width_out = 0;
  std::int64_t width_back = 0;
  std::int64_t layer = 0;
};

struct ModelSizes {
  std::vector<SizedBlock> blocks;
  // All but the routed experts. What lies outside the layers goes with the first or the last.
  std::vector<std::int64_t> dense_bytes_by_layer;
  std::int64_t expert_parameters = 0;
  std::int64_t total_parameters = 0;
  std::int64_t element_bytes = 0;  // Of the experts, and so of the rows that travel.
  std::int64_t hidden_size = 0;
  bool exact = true;
};

// Splits the weights into experts and the rest, as the runtime does. `element_bytes` is for weights
// that have none of their own. Throws Error.
ModelSizes size_model(const ModelTree& tree, std::int64_t element_bytes);

}  // namespace epweave
