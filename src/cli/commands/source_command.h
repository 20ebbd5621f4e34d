#pragma once

#include <memory>
#include <string>
#include <vector>

#include "cli/build/invocation.h"
#include "cli/commands/command.h"

namespace epweave {

// Completes a command that does `invocation` on Python files: adds the options that choose the
// files and the output, and what to run. The command's own options may point into `invocation`.
Command source_command(Command command, std::shared_ptr<const Invocation> invocation);

Option diff_option(Invocation& invocation);
Option check_option(Invocation& invocation);
Option records_option(Invocation& invocation);
Option strict_option(Invocation& invocation);

}  // namespace epweave
