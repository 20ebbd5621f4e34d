#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "cli/io/exit.h"

namespace epweave {

// Commands describe themselves with these values so that only one file has to compile CLI11.

struct Option {
  std::string names;  // "-q,--quiet"
  // A bool is a flag; the others take a value.
  std::variant<bool*, std::string*, std::optional<std::int64_t>*> target;
  std::string help;
  std::string value_name = {};
  std::vector<std::string> choices = {};
  std::string implied = {};  // The value, if none follows the name.
};

struct Command {
  std::string name;
  std::string operands;  // For the usage line: "[PATH...]".
  std::string summary;
  std::string details;
  std::vector<Option> options;  // Their targets belong to `run`.
  // Returns the exit code, or throws UsageError.
  std::function<int(const std::vector<std::string>& operands)> run;
};

Command rewrite_command();
Command revert_command();
Command explain_command();
Command plan_command();
Command balance_command();
Command schedule_command();

// Runs the command that the arguments name, and returns the exit code. Throws UsageError.
int run_command_line(const std::vector<Command>& commands, std::vector<std::string> arguments);

}  // namespace epweave
