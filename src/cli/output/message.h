#pragma once

#include <string>

#include "contract/finding.h"

namespace epweave {

// Prints a finding on standard error. `path` may be empty.
void print_message(const std::string& path, const Finding& finding);

}  // namespace epweave
