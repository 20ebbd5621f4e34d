#pragma once

#include <string>
#include <vector>

#include "plan/checkpoint.h"

namespace epweave {

// The tensors of the checkpoint in a folder, from its headers alone. Nothing if it has none, or
// lacks some of the shards that its index lists. Throws Error.
std::vector<StoredTensor> read_safetensors_headers(const std::string& folder);

}  // namespace epweave
