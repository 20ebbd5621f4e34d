#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace epweave {

// A list of patterns with the syntax and the meaning of .gitignore.
class PathPatterns {
 public:
  void add(std::string_view pattern);
  // Adds each line of a .gitignore file that is not blank or a comment.
  void add_lines(std::string_view text);

  // What the last matching pattern says: true to leave the path out, false (from "!") to keep it.
  // `path` is relative to the patterns' folder. The folders above it are the caller's to ask about.
  [[nodiscard]] std::optional<bool> verdict(std::string_view path, bool is_folder) const;

 private:
  struct Pattern {
    std::vector<std::string> segments;
    // What the last name must start and end with, which settles nearly every comparison.
    std::string prefix;
    std::string suffix;
    bool negated = false;
    bool folders_only = false;
  };

  std::vector<Pattern> patterns_;
};

}  // namespace epweave
