#include "cli/source_command.h"

namespace epweave {

Command explain_command() {
  const auto job = std::make_shared<Job>();
  job->action = Action::kExplain;
  Command command;
  command.name = "explain";
  command.summary = "Show each MoE block: its regions, or why it is refused";
  command.details = "Writes nothing.";
  command.options = {strict_option(*job), records_option(*job)};
  return source_command(command, job);
}

}  // namespace epweave
