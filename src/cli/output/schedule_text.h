#pragma once

#include <string>

#include "schedule/config.h"

namespace epweave {

// A table of the operators, under a few lines of sizes.
std::string schedule_summary(const schedule::RuntimeConfig& config);

// Everything in the config, with one task to a line.
std::string schedule_json(const schedule::RuntimeConfig& config);

}  // namespace epweave
