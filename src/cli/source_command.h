#pragma once

#include <memory>
#include <string>
#include <vector>

#include "cli/command.h"
#include "cli/job.h"

namespace epweave {

// Completes a command that does `job` on Python files: adds the options that choose the files and
// the output, and what to run. The command's own options may point into `job`.
Command source_command(Command command, std::shared_ptr<const Job> job);

Option diff_option(Job& job);
Option check_option(Job& job);
Option records_option(Job& job);
Option strict_option(Job& job);

}  // namespace epweave
