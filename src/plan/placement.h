#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "plan/plan.h"

namespace epweave {

// The rank within its expert group of each expert.
using Owners = std::vector<std::int64_t>;
// The rows that each expert of each block was sent.
using Loads = std::map<std::string, std::vector<double>>;

// Throws Error.
Loads parse_loads(std::string_view text);

// As the runtime places experts without a plan: each run spread out, with neighbours together.
Owners even_owners(const std::vector<std::int64_t>& runs, std::int64_t ranks);
// Evens out the load. Each rank holds as many experts of each run as before, so memory stays.
Owners balanced_owners(const std::vector<std::int64_t>& runs, std::int64_t ranks,
                       const std::vector<double>& loads);
// The busiest rank's load over the mean.
double imbalance(const Owners& owners, std::int64_t ranks, const std::vector<double>& loads);

ExpertsByRank by_rank(const Owners& owners, std::int64_t ranks);

}  // namespace epweave
