#pragma once

#include "plan/model_keys.h"
#include "plan/model_tree.h"
#include "trace/interpreter.h"

namespace epweave::trace {

// Lists the weights and blocks of a traced model. `fallback` fills in what a block and its config
// do not say. Throws Error if an unknown part could hold a block, or if a block is refused.
ModelTree read_tree(Interpreter& interpreter, const Value& model, const ModelKeys& keys,
                    const Routing& fallback, const ModuleObserver& on_module);

}  // namespace epweave::trace
