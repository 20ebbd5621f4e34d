#pragma once

#include <vector>

#include "cli/settings/settings_table.h"
#include "contract/boundary.h"

namespace epweave {

// The `boundary` entries of epweave's table. Throws Error.
std::vector<Declaration> read_declarations(const SettingsTable& settings);

}  // namespace epweave
