#include "cli/commands/command.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <charconv>

#include "cli/io/console.h"
#include "cli/io/python.h"
#include "cli/version.h"
#include "contract/error.h"
#include "text/strings.h"
#include "text/suggest.h"

namespace epweave {
namespace {

// These need torch. `python -m epweave` reads their arguments.
constexpr std::array<std::pair<const char*, const char*>, 5> kPythonCommands{{
    {"run", "Run an unchanged training script with its MoE models sharded"},
    {"verify", "Check a small copy of a model on local ranks against one process"},
    {"record", "Build a model without weights, and write down its MoE blocks"},
    {"report", "Merge the traces of epweave.profile, and say who held the others up"},
    {"compare", "Find the first tensor that differs between two dumps"},
}};

class HelpFormatter final : public CLI::Formatter {
 public:
  explicit HelpFormatter(std::string usage) : usage_(std::move(usage)) { column_width(26); }

  std::string make_usage(const CLI::App* /*app*/, std::string /*name*/) const override {
    return concat("\nUsage: epweave ", usage_, '\n');
  }

 private:
  std::string usage_;
};

void store_value(const Option& option, const std::string& value) {
  if (!option.choices.empty() && std::ranges::count(option.choices, value) == 0) {
    throw UsageError(concat("unknown value `", value, "` for ", option.names, "; ",
                            suggestion(value, option.choices)));
  }
  if (value.empty()) throw UsageError(concat(option.names, " needs a value"));
  if (const auto* text = std::get_if<std::string*>(&option.target)) {
    **text = value;
    return;
  }
  std::int64_t number = 0;
  const char* end = value.data() + value.size();
  const auto parsed = std::from_chars(value.data(), end, number);
  if (parsed.ec != std::errc() || parsed.ptr != end) {
    throw UsageError(concat(option.names, " takes a whole number, not `", value, '`'));
  }
  *std::get<std::optional<std::int64_t>*>(option.target) = number;
}

void declare_option(CLI::App& app, const Option& option) {
  if (const auto* flag = std::get_if<bool*>(&option.target)) {
    app.add_flag_callback(
           option.names, [target = *flag] { *target = true; }, option.help)
        ->disable_flag_override();
    return;
  }
  const std::string choices = option.choices.empty() ? "" : ": " + join(option.choices, ", ");
  app.add_option_function<std::string>(
         option.names, [&option](const std::string& value) { store_value(option, value); },
         option.help + choices)
      ->type_name(option.value_name)
      ->take_last();
}

void add_implied_value(const Option& option, std::vector<std::string>& arguments) {
  for (std::size_t i = 0; i < arguments.size() && arguments[i] != "--"; ++i) {
    const bool is_bare = i + 1 == arguments.size() || arguments[i + 1].starts_with('-');
    if (arguments[i] == option.names && is_bare) arguments[i] += '=' + option.implied;
  }
}

// Operands are CLI11's leftovers, since as positionals it would read "[a,b]" as a list of two.
std::vector<std::string> operands_of(const CLI::App& app) {
  std::vector<std::string> operands = app.remaining();
  for (const std::string& word : operands) {
    if (word == "-" || !word.starts_with('-')) continue;
    std::vector<std::string> known;
    for (const CLI::Option* option : app.get_options()) known.push_back(option->get_name());
    const std::string name = word.substr(0, word.find('='));
    throw UsageError(concat("unknown option `", name, "`; ", suggestion(name, known)));
  }
  return operands;
}

}  // namespace

int run_command_line(const std::vector<Command>& commands, std::vector<std::string> arguments) {
  CLI::App app("Make a PyTorch mixture-of-experts model expert-parallel by rewriting its source.");
  app.set_help_flag("-h,--help", "Show this help");
  app.set_version_flag("-V,--version", concat("epweave ", kVersion), "Show the version");
  app.allow_extras()->require_subcommand(0, 1);
  app.formatter(std::make_shared<HelpFormatter>("COMMAND [OPTIONS] ..."));
  app.footer(
      "Start with `epweave rewrite --diff PATH`, which writes nothing.\n"
      "`epweave COMMAND --help` describes one command.");
  std::vector<std::string> names;
  for (const Command& command : commands) {
    names.push_back(command.name);
    CLI::App& declared = *app.add_subcommand(command.name, command.summary);
    declared.group("Commands")->footer(command.details);
    declared.formatter(
        std::make_shared<HelpFormatter>(concat(command.name, " [OPTIONS] ", command.operands)));
    for (const Option& option : command.options) {
      declare_option(declared, option);
      if (!option.implied.empty()) add_implied_value(option, arguments);
    }
  }
  for (const auto& [name, summary] : kPythonCommands) {
    if (!arguments.empty() && arguments[0] == name) hand_over_to_python(arguments);
    names.emplace_back(name);
    app.add_subcommand(name, summary)->group("Commands that need torch");
  }

  const auto separator = std::ranges::find(arguments, "--");
  // CLI11 would swallow this word, as the end of the command.
  std::replace(arguments.begin(), separator, std::string("++"), std::string("./++"));
  try {
    app.parse(std::vector(std::make_reverse_iterator(separator), arguments.rend()));
  } catch (const CLI::CallForVersion& version) {
    Console(stdout).write(concat(version.what(), '\n'));
    return kExitDone;
  } catch (const CLI::Success&) {
    Console(stdout).write(app.help());
    return kExitDone;
  } catch (const CLI::ParseError& error) {
    throw UsageError(error.what());
  }

  if (const std::vector<std::string> stray = operands_of(app); !stray.empty()) {
    throw UsageError(concat("unknown command `", stray[0], "`; ", suggestion(stray[0], names)));
  }
  for (const Command& command : commands) {
    if (!app.got_subcommand(command.name)) continue;
    std::vector<std::string> operands = operands_of(*app.get_subcommand(command.name));
    if (separator != arguments.end()) {
      operands.insert(operands.end(), separator + 1, arguments.end());
    }
    return command.run(operands);
  }
  Console(stderr).write(app.help());
  return kExitError;
}

}  // namespace epweave
