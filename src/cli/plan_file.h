#pragma once

#include <string>

#include "plan/codes.h"
#include "plan/plan.h"

namespace epweave {

// Throws PlanError, which main() prints with the path, the code and the remedy.
Plan read_plan_file(const std::string& path);

// Likewise.
std::string read_whole_file(const std::string& path);

// Gives `path` to any PlanError that `work` throws without one.
template <typename Work>
auto about_file(const std::string& path, const Work& work) {
  try {
    return work();
  } catch (const PlanError& error) {
    if (!error.path().empty()) throw;
    throw PlanError(error.finding().code, error.what(), path, error.finding().location);
  }
}

// Prints a finding on standard error. `path` may be empty.
void print_message(const std::string& path, const Finding& finding);

}  // namespace epweave
