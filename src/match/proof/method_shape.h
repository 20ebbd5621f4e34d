#pragma once

#include "contract/block.h"
#include "match/flow/flow.h"

namespace epweave {

// Throws Refusal if the method cannot be given a wrapper beside those of `earlier`.
void check_wrappable(const FunctionInfo& function, const BlockContract& earlier);

// Throws Refusal if a copy of the method's statements would not do what they do.
void check_copyable(const FunctionInfo& function, const Flow& flow);

}  // namespace epweave
