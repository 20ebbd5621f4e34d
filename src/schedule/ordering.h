#pragma once

#include "schedule/config.h"

// The steps that follow the generic fill. They reorder the queues, and renumber no task.
namespace epweave::schedule {

// Has each operator take its experts from the last to the first.
void reverse_experts(RuntimeConfig& config);

// Has each round of transfers begin with this rank, so that ranks do not all address one peer.
void start_transfers_at_own_rank(RuntimeConfig& config);

// Ends the vector queue with the task that waits for the final counter.
void append_terminator(RuntimeConfig& config);

}  // namespace epweave::schedule
