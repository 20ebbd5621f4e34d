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
};

// Chooses `ep` if the request has none, and places the experts. Throws Error.
Planning make_plan(const ModelSizes& model, const LayoutRequest& request, const Workload& workload,
                   const std::optional<Loads>& loads);

}  // namespace epweave
