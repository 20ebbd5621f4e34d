#include "cli/commands/source_command.h"

namespace epweave {

Command rewrite_command() {
  const auto invocation = std::make_shared<Invocation>();
  invocation->action = Action::kRewrite;
  Command command;
  command.name = "rewrite";
  command.summary = "Write expert parallelism into MoE blocks, in place";
  command.details =
      "Keeps each block's `forward` as `_forward_impl`, and adds a wrapper that exchanges tokens\n"
      "once `epweave.parallelize` turns it on. Run it again after editing a block.";
  command.options = {
      diff_option(*invocation),
      check_option(*invocation),
      strict_option(*invocation),
      records_option(*invocation),
      {"--plan", &invocation->plan_path, "Rewrite exactly the boundaries of this plan", "FILE"},
      {"--out", &invocation->out, "Leave the source alone, and write an importable copy", "DIR"},
      {"--report", &invocation->report_path, "Write each file's build record as JSON", "FILE"},
      {"--force", &invocation->options.force,
       "Replace generated code even if it was edited by hand"},
  };
  return source_command(command, invocation);
}

}  // namespace epweave
