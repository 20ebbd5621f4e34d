#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace epweave {

// The root of the work tree that holds this absolute path, ending in a slash. Empty if none does.
std::string_view repository_of(std::string_view path);

// As code hosts name the file: from the root of its repository, or else from the working directory.
std::string path_in_repository(const std::string& absolute);

// What git ignores below the folder, as sorted absolute paths with no final slash. A folder stands
// for all that is in it. Nothing if git cannot be run, or will not read the repository.
std::optional<std::vector<std::string>> ignored_by_git(const std::string& folder);

}  // namespace epweave
