#pragma once

#include <string>

#include "contract/finding.h"
#include "plan/plan.h"

namespace epweave {

// A config, plan or loads file. Throws Error, with the path, and with `code` if it is too large.
std::string read_input_file(const std::string& path, const Code& code);

// Throws Error, with the path.
Plan read_plan_file(const std::string& path);

}  // namespace epweave
