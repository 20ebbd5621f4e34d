#include "cli/commands/source_command.h"

#include <algorithm>
#include <utility>

#include "cli/build/build_file.h"
#include "cli/build/build_report.h"
#include "cli/build/records_file.h"
#include "cli/build/sources.h"
#include "cli/build/summary.h"
#include "cli/build/unmatched.h"
#include "cli/io/output_files.h"
#include "cli/io/thread_pool.h"
#include "cli/output/printer.h"
#include "cli/planning/input_files.h"
#include "contract/error.h"
#include "plan/plan_json.h"
#include "text/strings.h"

namespace epweave {
namespace {

struct SharedFlags {
  std::string stdin_filename;
  std::string output_format = "text";
  std::string color = "auto";
  bool ignore_exclude = false;
  bool quiet = false;
};

std::vector<Source> choose_sources(SourceFinder& finder, const std::vector<std::string>& paths,
                                   const SharedFlags& flags) {
  const auto dashes = static_cast<std::size_t>(std::ranges::count(paths, "-"));
  if (dashes == 0 && flags.stdin_filename.empty()) {
    return finder.find(paths.empty() ? std::vector<std::string>{"."} : paths);
  }
  if (dashes < paths.size()) {
    throw UsageError("standard input (`-`, --stdin-filename) cannot be mixed with other paths");
  }
  return {finder.standard_input(flags.stdin_filename.empty() ? "-" : flags.stdin_filename)};
}

std::unique_ptr<Printer> choose_printer(std::string_view format, const PrinterSetup& setup) {
  if (format == "json") return json_printer(setup);
  if (format == "github") return github_printer(setup);
  if (format == "sarif") return sarif_printer(setup);
  return text_printer(setup);
}

void load_plan(Invocation& invocation) {
  if (invocation.plan_path.empty()) return;
  const Plan plan = read_plan_file(invocation.plan_path);
  const auto instances = std::make_shared<std::vector<Instance>>();
  auto& classes = invocation.options.only_classes.emplace();
  for (const PlannedBoundary& boundary : plan.boundaries) {
    instances->push_back({boundary.fqn, boundary.class_name});
    classes.insert(boundary.source_classes.begin(), boundary.source_classes.end());
  }
  invocation.options.plan = instances;
  invocation.plan_digest = digest_of(plan_json(plan));
}

void load_records(Invocation& invocation) {
  if (invocation.records_path.empty()) return;
  invocation.options.records = std::make_shared<Records>(read_records(invocation.records_path));
  if (invocation.options.plan == nullptr) return;
  const auto missing = records_missing_from(*invocation.options.plan, *invocation.options.records);
  if (!missing.empty()) {
    throw Error(codes::kRecordsUnplanned,
                concat("the plan lacks the recorded ", join(missing, ", ")), invocation.plan_path);
  }
}

int run_invocation(Invocation invocation, const std::vector<std::string>& paths,
                   const SharedFlags& flags) {
  if (!invocation.report_path.empty()) check_output_name(invocation.report_path);
  load_plan(invocation);
  load_records(invocation);
  invocation.options.preview = !invocation.writes();
  SourceFinder finder(flags.ignore_exclude);
  const std::vector<Source> sources = choose_sources(finder, paths, flags);
  if (!invocation.out.empty() && (sources.size() != 1 || sources[0].from_standard_input)) {
    throw UsageError("--out takes one file, the one that defines the model; it finds the siblings");
  }

  const Console output(stdout, flags.color);
  const Console messages(stderr, flags.color);
  const bool filters =
      invocation.writes() && !sources.empty() && sources.front().from_standard_input;
  const std::unique_ptr<Printer> printer = choose_printer(
      flags.output_format,
      {invocation, invocation.diff || filters ? messages : output, messages, flags.quiet});

  Summary summary;
  Unmatched unmatched;
  std::vector<Snapshot> snapshots;
  const auto show = [&](const FileResult& result) {
    printer->add(result);
    if (!invocation.report_path.empty()) snapshots.push_back(*result.snapshot);
  };
  for_each_in_order(sources.size(), [&](std::size_t index) {
    return [&, result = build_file(sources[index], invocation)] {
      invocation.diff ? output.write_patch(result.output) : output.write(result.output);
      show(result);
      summary.add(result);
      unmatched.add(result);
    };
  });
  for (const FileResult& result : unmatched.results(invocation)) {
    show(result);
    if (result.status == FileStatus::kFailed) summary.add(result);
  }
  printer->finish(summary);
  if (!invocation.report_path.empty())
    write_output(invocation.report_path, build_report(snapshots));
  return summary.exit_code(invocation);
}

}  // namespace

Command source_command(Command command, std::shared_ptr<const Invocation> invocation) {
  const auto flags = std::make_shared<SharedFlags>();
  command.operands = "[PATH...]";
  command.details +=
      "\n\nA PATH is a file, a folder to search for *.py (by default the current one), or `-` for\n"
      "standard input. Settings come from the nearest epweave.toml or pyproject.toml upward.\n\n"
      "Exit code: 0 done or nothing to do, ";
  command.details += invocation->action == Action::kExplain
                         ? "2 error."
                         : "1 --diff or --check found changes, 2 error.";
  command.options.insert(
      command.options.end(),
      {
          {"--ignore-exclude", &flags->ignore_exclude, "Disregard the `exclude` setting"},
          {"--stdin-filename", &flags->stdin_filename,
           "The name and settings to give standard input", "PATH"},
          {"--output-format",
           &flags->output_format,
           "How to report",
           "FORMAT",
           {"text", "json", "github", "sarif"}},
          {"--color", &flags->color, "When to use colour", "WHEN", {"auto", "always", "never"}},
          {"-q,--quiet", &flags->quiet, "Leave out the list of changed files and the summary"},
      });
  command.run = [invocation = std::move(invocation), flags](const std::vector<std::string>& paths) {
    return run_invocation(*invocation, paths, *flags);
  };
  return command;
}

Option diff_option(Invocation& invocation) {
  return {"--diff", &invocation.diff, "Print a patch for `git apply`, and write nothing"};
}

Option check_option(Invocation& invocation) {
  return {"--check", &invocation.check, "List the files that would change, and write nothing"};
}

Option records_option(Invocation& invocation) {
  return {"--records", &invocation.records_path,
          "Go by what `python -m epweave record` saw, not by rules", "FILE"};
}

Option strict_option(Invocation& invocation) {
  return {"--strict", &invocation.options.strict, "Make a refused block an error, not a warning"};
}

}  // namespace epweave
