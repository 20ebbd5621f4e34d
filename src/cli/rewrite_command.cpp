#include "cli/source_command.h"

namespace epweave {

Command rewrite_command() {
  const auto job = std::make_shared<Job>();
  job->action = Action::kRewrite;
  Command command;
  command.name = "rewrite";
  command.summary = "Write expert parallelism into MoE blocks, in place";
  command.details =
      "Keeps each block's `forward` as `_forward_impl`, and adds a wrapper that exchanges tokens\n"
      "once `epweave.parallelize` turns it on. Run it again after editing a block.";
  command.options = {
      diff_option(*job),
      check_option(*job),
      strict_option(*job),
      records_option(*job),
      {"--plan", &job->plan_path, "Rewrite exactly the boundaries of this plan", "FILE"},
      {"--out", &job->out, "Leave the source alone, and write an importable copy", "DIR"},
      {"--report", &job->report_path, "Write each file's build record as JSON", "FILE"},
      {"--force", &job->options.force, "Replace generated code even if it was edited by hand"},
  };
  return source_command(command, job);
}

}  // namespace epweave
