#pragma once

#include <string>
#include <vector>

#include "cli/settings/project.h"
#include "contract/finding.h"

namespace epweave {

// One file to work on, or one thing that stood in the way of finding files.
struct Source {
  std::string name;  // As the user would spell it.
  std::string path;  // Absolute, with links resolved.
  const Project* project = nullptr;
  std::vector<Finding> problems;  // If there are any, the file is not read.
  bool named = false;             // On the command line, and not met in a walk.
  bool linked = false;            // Reached through a symbolic link.
  bool excluded = false;
  bool from_standard_input = false;
};

// Turns the command line's paths into sources. They point into this object.
class SourceFinder {
 public:
  explicit SourceFinder(bool ignore_exclude) : ignore_exclude_(ignore_exclude) {}

  // Each file once, sorted by name.
  std::vector<Source> find(const std::vector<std::string>& paths);
  // Standard input, under the settings that a file of this name would have.
  Source standard_input(const std::string& name);

 private:
  struct Folder;
  struct Harvest;

  void add_argument(const std::string& argument, Harvest& found);
  void search(const Folder& folder, Harvest& found);
  Source resolve(std::string name, std::string path);

  bool ignore_exclude_;
  Projects projects_;
};

}  // namespace epweave
