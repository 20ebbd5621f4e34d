#pragma once

#include <stdexcept>
#include <string>
#include <vector>

namespace epweave {

struct RuleFile {
  std::string path;  // For a built-in file, relative to rules/: "regions/routed-call.toml".
  std::string text;
};

// A rule file that cannot be used. The message names the file and the cause.
class RuleError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Everything under rules/, in the order that the meson.build files there list it.
std::vector<RuleFile> builtin_rule_files();

}  // namespace epweave
