#include "cli/commands/source_command.h"

namespace epweave {

Command revert_command() {
  const auto invocation = std::make_shared<Invocation>();
  invocation->action = Action::kRevert;
  Command command;
  command.name = "revert";
  command.summary = "Undo a rewrite exactly, keeping your later edits";
  command.details = "Removes the generated code, and gives `_forward_impl` its name back.";
  command.options = {
      diff_option(*invocation),
      check_option(*invocation),
      {"--force", &invocation->options.force,
       "Remove generated code even if it was edited by hand"},
  };
  return source_command(command, invocation);
}

}  // namespace epweave
