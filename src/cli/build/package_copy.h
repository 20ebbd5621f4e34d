#pragma once

#include <functional>
#include <map>
#include <string>

#include "engine/rewriter.h"

namespace epweave {

// By path within the package.
using PackageFiles = std::map<std::string, std::string>;

struct PackageCopy {
  PackageFiles files;
  std::string patch;      // From the originals to the copies.
  std::size_t edits = 0;  // Of the rewriter's, in all files.
  std::vector<BlockSummary> sibling_blocks;
};

using SiblingRewriter =
    std::function<SourceOutcome(const std::string& path, std::string_view text)>;

// An importable package of the file at `path` (absolute, links unresolved) and the siblings that it
// imports, all rewritten. Imports that leave the folder become absolute. Throws Error.
PackageCopy copy_as_package(const std::string& path, std::string_view text,
                            const SourceOutcome& outcome, const SiblingRewriter& rewrite);

}  // namespace epweave
