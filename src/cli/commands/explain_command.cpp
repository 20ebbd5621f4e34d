#include "cli/commands/source_command.h"

namespace epweave {

Command explain_command() {
  const auto invocation = std::make_shared<Invocation>();
  invocation->action = Action::kExplain;
  Command command;
  command.name = "explain";
  command.summary = "Show each MoE block: its regions, or why it is refused";
  command.details = "Writes nothing.";
  command.options = {strict_option(*invocation), records_option(*invocation)};
  return source_command(command, invocation);
}

}  // namespace epweave
