#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cli/io/path_patterns.h"
#include "cli/settings/parallel_settings.h"
#include "cli/settings/settings_table.h"
#include "contract/boundary.h"

namespace epweave {

inline constexpr std::string_view kOwnSettingsFile = "epweave.toml";
inline constexpr std::string_view kSharedSettingsFile = "pyproject.toml";

struct Settings {
  PathPatterns exclude;
  std::vector<Setting<std::string>> rule_folders;  // Absolute.
  std::vector<Declaration> boundaries;
  std::optional<ParallelSettings> parallel;
};

// Reads the text of the settings file at `path` (absolute). Gives nothing for a pyproject.toml
// without [tool.epweave]. Throws Error.
std::optional<Settings> parse_settings(const std::string& path, std::string_view text);

}  // namespace epweave
