#pragma once

#include <string>
#include <vector>

namespace epweave {

struct RuleFile {
  std::string path;  // For a built-in file, relative to rules/: "regions/routed-call.toml".
  std::string text;
};

// Everything under rules/, in the order that the meson.build files there list it.
std::vector<RuleFile> builtin_rule_files();

}  // namespace epweave
