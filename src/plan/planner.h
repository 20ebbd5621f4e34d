#pragma once

#include <optional>
#include <string>
#include <vector>

#include "plan/costs.h"
#include "plan/layout.h"
#include "plan/loads.h"

namespace epweave {

// The busiest rank's load over the mean, averaged over the measured blocks.
struct Balance {
  double before = 1;
  double after = 1;
  std::size_t blocks = 0;
};

struct Planning {
  Plan plan;
  Workload workload;
  std::vector<Costs> ranking;  // The plan's own come first.
  std::optional<Balance> balance;
  bool is_searched = false;      // Nothing fitted without tensor or pipeline parallelism.
  bool needs_sharding = false;   // Or without more sharding than was asked for.
  std::optional<Costs> nearest;  // If nothing fitted even so: the least peak that was found.
};

// Chooses `ep` if the request has none, and if nothing fits, sharding and then `tp` and `pp`.
// Places the experts. Throws Error.
Planning make_plan(const ModelSizes& model, const LayoutRequest& request, const Workload& workload,
                   const std::optional<Loads>& loads);

}  // namespace epweave
