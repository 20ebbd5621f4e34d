#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cli/build/excerpt.h"
#include "cli/build/invocation.h"
#include "cli/build/sources.h"
#include "session/session.h"

namespace epweave {

// "Changed" includes "would be changed", when the invocation does not write.
enum class FileStatus : std::uint8_t { kUnchanged, kChanged, kExcluded, kFailed };

struct FileResult {
  const Source* source = nullptr;
  std::shared_ptr<const Snapshot> snapshot;
  FileStatus status = FileStatus::kUnchanged;  // As the snapshot has it.
  bool published = false;                      // The folder of --out was written.
  std::vector<BlockSummary> blocks;
  std::vector<RequestedModule> matched;
  std::vector<Finding> findings;
  std::vector<Excerpt> excerpts;  // One for each finding.
  std::string output;             // The patch, or the source text when it came on standard input.
};

// Reads, transforms and writes one file. Trouble ends up among the findings.
FileResult build_file(const Source& source, const Invocation& invocation);

// For a settings, records or plan file with entries that no source matched.
FileResult unmatched_result(const Source& source, std::vector<Finding> findings,
                            std::vector<std::string> entries);

}  // namespace epweave
