#pragma once

#include "match/flow/context.h"

// Every rank must enter every exchange, so these ask what ranks with different batches agree on.
namespace epweave {

// Whether `region` is reached on all ranks or on none, in each call of the method. Throws Refusal
// if it is in a loop that ranks could run a different number of times.
bool ranks_reach_together(const Node& region, const Flow& flow, const ClassContext& context);

// Whether `node` runs only under some condition that lies within `outer`.
bool is_conditional_within(const Node& node, const Node& outer);

}  // namespace epweave
