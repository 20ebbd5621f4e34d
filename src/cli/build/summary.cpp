#include "cli/build/summary.h"

#include <vector>

#include "cli/io/exit.h"
#include "text/strings.h"

namespace epweave {
namespace {

std::string counted(std::size_t count, std::string_view noun) {
  return concat(count, ' ', noun, count == 1 ? "" : "s");
}

}  // namespace

void Summary::add(const FileResult& result) {
  switch (result.status) {
    case FileStatus::kChanged:
      ++changed;
      break;
    case FileStatus::kUnchanged:
      ++unchanged;
      break;
    case FileStatus::kExcluded:
      ++excluded;
      break;
    case FileStatus::kFailed:
      ++failed;
      break;
  }
  blocks += result.blocks.size();
  for (const BlockSummary& block : result.blocks) {
    if (block.state == BlockState::kRefused) ++refused;
  }
}

std::string Summary::line(const Invocation& invocation) const {
  std::vector<std::string> parts;
  const auto mention = [&](std::size_t count, std::string_view noun, std::string_view fate) {
    if (count > 0) parts.push_back(concat(counted(count, noun), ' ', fate));
  };
  if (invocation.action != Action::kExplain) {
    mention(changed, "file",
            concat(invocation.previews() ? "would be " : "",
                   invocation.action == Action::kRevert ? "reverted" : "rewritten"));
    mention(unchanged, "file", "left unchanged");
  } else if (changed + unchanged > 0) {
    parts.push_back(concat(counted(blocks, "block"), " in ", counted(changed + unchanged, "file")));
  }
  mention(refused, "block", "refused");
  mention(excluded, "path", "excluded");
  mention(failed, "file", "failed");
  return parts.empty() ? "No Python files found" : join(parts, ", ");
}

int Summary::exit_code(const Invocation& invocation) const {
  if (failed > 0) return kExitError;
  return invocation.previews() && changed > 0 ? kExitWouldChange : kExitDone;
}

}  // namespace epweave
