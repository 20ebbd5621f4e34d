#pragma once

#include "match/flow/context.h"

namespace epweave {

// A variable that `loop` changes, and that a generator or closure which the loop uses reads
// whenever it is advanced or called. Reaching definitions place such a read too early.
struct LazyRead {
  const Node* reader = nullptr;  // Null if there is none.
  const Node* variable = nullptr;
};

LazyRead lazy_read_in(const Node& loop, const Flow& flow, const ClassContext& context);

}  // namespace epweave
