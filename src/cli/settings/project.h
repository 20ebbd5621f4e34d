#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "cli/settings/settings.h"
#include "contract/finding.h"
#include "engine/rewriter.h"

namespace epweave {

// One settings file, and what follows from it.
struct Project {
  std::string settings_path;  // Absolute; empty for files that have no settings above them.
  Settings settings;
  std::optional<Rewriter> rewriter;
  std::optional<Finding> problem;  // If set there is no rewriter, and no file may be touched.

  // Judges the last name in an absolute path below the settings' folder.
  [[nodiscard]] bool excludes(std::string_view path, bool is_folder) const;
};

struct Scope {
  const Project* project = nullptr;
  bool excluded = false;
};

// Finds the nearest settings upward, looking at each folder once. Serves many threads.
class Projects {
 public:
  Projects();

  Scope scope_of_folder(std::string_view folder);
  Scope scope_of_file(std::string_view path);

 private:
  Scope find_scope(std::string_view folder);
  const Project* load(std::string_view folder);

  std::mutex mutex_;
  std::deque<Project> projects_;  // The first has no settings.
  std::map<std::string, Scope, std::less<>> scopes_;
};

}  // namespace epweave
