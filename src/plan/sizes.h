#pragma once

#include <cstdint>
#include <vector>

#include "plan/model_tree.h"
#include "plan/widths.h"

namespace epweave {

struct SizedBlock {
  TreeBlock block;
  std::vector<std::int64_t> expert_bytes;  // By expert.
  // Lengths of the runs of like experts. A second run lacks some weights, as identities do.
  std::vector<std::int64_t> runs;
  // The widths of the rows that go to the experts and come back, over all of the block's sets.
  std::int64_t width_out = 0;
  std::int64_t width_back = 0;
  double inner_width = 0;  // What an expert keeps of a row between its projections.
  // The rows and columns of one expert's matrices, added up. An adapter has its rank times as many.
  double adapted_width = 0;
  std::int64_t layer = 0;
};

struct SizedLayer {
  std::int64_t dense_bytes = 0;  // All but the routed experts.
  Widths widths;
  // It has a convolution, as state-space and linear-attention layers do, and so no KV cache.
  bool is_recurrent = false;
};

struct ModelSizes {
  std::vector<SizedBlock> blocks;
  std::vector<SizedLayer> layers;  // Never empty.
  // What lies outside the layers, such as the embedding and the head.
  std::int64_t bytes_before_layers = 0;
  std::int64_t bytes_after_layers = 0;
  Dimensions dimensions;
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
