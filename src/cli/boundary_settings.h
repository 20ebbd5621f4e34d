#pragma once

#include <vector>

#include "cli/settings_table.h"
#include "contract/boundary.h"

namespace epweave {

// The `boundary` entries of epweave's table. Throws Failure.
std::vector<Declaration> read_declarations(const SettingsTable& settings);

}  // namespace epweave
