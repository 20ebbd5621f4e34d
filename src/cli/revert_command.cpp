#include "cli/source_command.h"

namespace epweave {

Command revert_command() {
  const auto job = std::make_shared<Job>();
  job->action = Action::kRevert;
  Command command;
  command.name = "revert";
  command.summary = "Undo a rewrite exactly, keeping your later edits";
  command.details = "Removes the generated code, and gives `_forward_impl` its name back.";
  command.options = {
      diff_option(*job),
      check_option(*job),
      {"--force", &job->options.force, "Remove generated code even if it was edited by hand"},
  };
  return source_command(command, job);
}

}  // namespace epweave
