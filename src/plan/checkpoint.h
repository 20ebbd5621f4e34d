#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "plan/model_tree.h"

namespace epweave {

// For torch's names and those of safetensors. Zero if the name is not known.
std::int64_t bytes_of_dtype(std::string_view name);

struct StoredTensor {
  Weight weight;
  bool is_plain = true;  // Floating point of 16 bits or more, and so neither packed nor quantised.
};

// `header` is the JSON that follows the length at the start of a safetensors file.
// Throws Error.
std::vector<StoredTensor> parse_safetensors_header(std::string_view header);

// Whether most of the elements are packed or have under 16 bits.
bool is_quantised(const std::vector<StoredTensor>& tensors);

// Fills the tree's gaps and dtypes from a checkpoint. Returns warnings about where the two differ.
std::vector<Finding> apply_checkpoint(const std::vector<StoredTensor>& tensors, ModelTree& tree);

// Throws Error with `code` if the count is absurd.
std::int64_t element_count(const Weight& weight, const Code& code);

}  // namespace epweave
