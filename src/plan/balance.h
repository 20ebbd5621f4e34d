#pragma once

#include <cstdint>
#include <vector>

#include "plan/plan.h"

namespace epweave {

// The rank within its expert group of each expert.
using Owners = std::vector<std::int64_t>;

// `runs` are the lengths of the runs of like experts.
Owners even_owners(const std::vector<std::int64_t>& runs, std::int64_t ranks);

// Evens out the load, moving few experts from `start`. Each rank holds as many experts of each run
// as before, so memory stays. To move fewer, the busiest rank may be left with `slack` more than
// the least that was found, as a fraction.
Owners balanced_owners(const Owners& start, const std::vector<std::int64_t>& runs,
                       std::int64_t ranks, const std::vector<double>& loads, double slack);

// The busiest rank's load over the mean.
double imbalance(const Owners& owners, std::int64_t ranks, const std::vector<double>& loads);
std::int64_t count_moved(const Owners& before, const Owners& after);
ExpertsByRank by_rank(const Owners& owners, std::int64_t ranks);

}  // namespace epweave
