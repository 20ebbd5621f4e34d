#pragma once

#include <functional>
#include <string>
#include <vector>

#include "contract/finding.h"
#include "contract/region.h"

namespace epweave {

// A Python file, with what the rewriter makes of it.
struct SourceFile {
  std::string path;
  std::string text;
  std::vector<BlockSummary> blocks = {};
  std::vector<Finding> findings = {};
};

// Null if there is no such file. What it returns must last as long as the loader does.
using SourceLoader = std::function<const SourceFile*(const std::string& path)>;

}  // namespace epweave
