#pragma once

#include <string_view>
#include <vector>

#include "syntax/source_index.h"

namespace epweave {

// A statement `obj.<attribute> = MethodType(function, obj)`, on a line of its own.
struct Install {
  const LogicalLine* line = nullptr;
  const Node* attribute = nullptr;  // The identifier.
  const Node* function = nullptr;
  const Node* object = nullptr;
};

// Those that set `forward` or `_forward_impl`, in source order.
std::vector<Install> find_installs(const SourceIndex& index);

}  // namespace epweave
