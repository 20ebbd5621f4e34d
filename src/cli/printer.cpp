#include "cli/printer.h"

#include <algorithm>

#include "cli/codes.h"
#include "text/strings.h"

namespace epweave {
namespace {

bool is_changed_by(Action action, BlockState state) {
  if (state == BlockState::kRefused || state == BlockState::kSkipped) return false;
  return state != (action == Action::kRevert ? BlockState::kNew : BlockState::kCurrent);
}

}  // namespace

Location shown_location(Location location) {
  return {.line = std::max<std::size_t>(location.line, 1),
          .column = std::max<std::size_t>(location.column, 1)};
}

std::string message_of(const Finding& finding) {
  return concat(finding.class_name, finding.class_name.empty() ? "" : ": ", finding.cause);
}

std::vector<Finding> annotations_of(const FileResult& result, const Job& job) {
  std::vector<Finding> findings = result.findings;
  if (result.status != FileStatus::kChanged || !job.previews()) return findings;
  const std::string cause = concat(
      "`epweave ", job.action == Action::kRevert ? "revert" : "rewrite", "` would change this");
  for (const BlockSummary& block : result.blocks) {
    if (!is_changed_by(job.action, block.state)) continue;
    findings.push_back(
        {Severity::kError, codes::kWouldChange, block.location, block.class_name, cause});
  }
  if (findings.size() == result.findings.size()) {
    findings.push_back({Severity::kError, codes::kWouldChange, {}, {}, cause});
  }
  return findings;
}

}  // namespace epweave
