#include <unistd.h>

#include "cli/commands/command.h"
#include "cli/io/console.h"
#include "cli/io/disk.h"
#include "contract/error.h"
#include "plan/plan_json.h"

namespace epweave {

Command balance_command() {
  Command command;
  command.name = "balance";
  command.summary = "Even out a running model's experts, moving few of them";
  command.details =
      "Reads each block's loads and placement as JSON from standard input, and prints the new\n"
      "placement. This is the part of `epweave.rebalance` that decides.\n\n"
      "Exit code: 0 done, 2 error.";
  command.run = [](const std::vector<std::string>& operands) {
    if (!operands.empty()) throw UsageError("balance reads standard input, and takes no paths");
    const BalanceRequest request = about_file(
        "<stdin>", [] { return parse_balance_request(FileReader().read_stream(STDIN_FILENO)); });
    Console(stdout).write(balanced_json(request));
    return kExitDone;
  };
  return command;
}

}  // namespace epweave
