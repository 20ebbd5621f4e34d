#include "cli/output/printer.h"

#include "contract/codes.h"
#include "text/strings.h"

namespace epweave {
namespace {

bool is_changed_by(Action action, BlockState state) {
  if (state == BlockState::kRefused || state == BlockState::kSkipped) return false;
  return state != (action == Action::kRevert ? BlockState::kNew : BlockState::kCurrent);
}

}  // namespace

std::vector<Finding> annotations_of(const FileResult& result, const Invocation& invocation) {
  std::vector<Finding> findings = result.findings;
  if (result.status != FileStatus::kChanged || !invocation.previews()) return findings;
  const std::string cause =
      concat("`epweave ", invocation.action == Action::kRevert ? "revert" : "rewrite",
             "` would change this");
  for (const BlockSummary& block : result.blocks) {
    if (!is_changed_by(invocation.action, block.state)) continue;
    findings.push_back(
        {Severity::kError, codes::kWouldChange, block.location, block.class_name, cause});
  }
  if (findings.size() == result.findings.size()) {
    findings.push_back({Severity::kError, codes::kWouldChange, {}, {}, cause});
  }
  return findings;
}

}  // namespace epweave
