#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cli/io/path_patterns.h"

namespace epweave {

// What is ignored in one folder. In a repository git is asked, since the answer depends on its
// index and settings. Elsewhere the .gitignore files are read. Cheap to copy. All paths are
// absolute.
class GitIgnore {
 public:
  // What the folders above `folder` say about its content. If they ignore the folder itself they
  // say nothing, because the user has asked for it all the same.
  static GitIgnore above(std::string_view folder);

  // Adds the folder's own files. At the root of a repository, what came before is dropped.
  [[nodiscard]] GitIgnore inside(std::string_view folder) const;
  [[nodiscard]] bool ignores(std::string_view path, bool is_folder) const;

 private:
  struct Layer {
    std::shared_ptr<const Layer> outer;
    std::size_t folder_length = 0;
    PathPatterns patterns;
  };

  [[nodiscard]] GitIgnore with_files_of(std::string_view folder) const;
  static std::optional<GitIgnore> from_git(std::string_view folder);
  void add_file(std::string_view folder, std::string_view name);

  std::shared_ptr<const Layer> innermost_;
  std::shared_ptr<const std::vector<std::string>> listed_;  // By git, in place of any layers.
};

}  // namespace epweave
