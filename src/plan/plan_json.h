#pragma once

#include <string>
#include <vector>

#include "plan/loads.h"
#include "plan/planner.h"

namespace epweave {

// The plan alone, without what was predicted.
std::string plan_json(const Plan& plan);
// The plan file: the plan, and what was predicted for it.
std::string planning_json(const Planning& planning);
// Balances each block of the request.
std::string balanced_json(const BalanceRequest& request);

}  // namespace epweave
