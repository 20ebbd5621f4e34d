#include "cli/source_command.h"

#include <algorithm>
#include <utility>

#include "cli/build_report.h"
#include "cli/failure.h"
#include "cli/output_files.h"
#include "cli/parallel.h"
#include "cli/plan_file.h"
#include "cli/printer.h"
#include "cli/process.h"
#include "cli/records_file.h"
#include "cli/sources.h"
#include "cli/summary.h"
#include "cli/unmatched.h"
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

void load_plan(Job& job) {
  if (job.plan_path.empty()) return;
  const Plan plan = read_plan_file(job.plan_path);
  const auto instances = std::make_shared<std::vector<Instance>>();
  auto& classes = job.options.only_classes.emplace();
  for (const PlannedBoundary& boundary : plan.boundaries) {
    instances->push_back({boundary.fqn, boundary.class_name});
    classes.insert(boundary.source_classes.begin(), boundary.source_classes.end());
  }
  job.options.plan = instances;
  job.plan_digest = digest_of(Json(plan_document(plan)).dump());
}

void load_records(Job& job) {
  if (job.records_path.empty()) return;
  job.options.records = std::make_shared<Records>(read_records(job.records_path));
  if (job.options.plan == nullptr) return;
  const auto missing = records_missing_from(*job.options.plan, *job.options.records);
  if (!missing.empty()) {
    throw UsageError(concat("the plan lacks the recorded ", join(missing, ", "),
                            "; make it again with `epweave plan --records`"));
  }
}

int run_job(Job job, const std::vector<std::string>& paths, const SharedFlags& flags) {
  if (!job.report_path.empty()) check_output_name(job.report_path);
  load_plan(job);
  load_records(job);
  job.options.preview = !job.writes();
  SourceFinder finder(flags.ignore_exclude);
  const std::vector<Source> sources = choose_sources(finder, paths, flags);
  if (!job.out.empty() && (sources.size() != 1 || sources[0].from_standard_input)) {
    throw UsageError("--out takes one file, the one that defines the model; it finds the siblings");
  }

  const Console output(stdout, flags.color);
  const Console messages(stderr, flags.color);
  const bool filters = job.writes() && !sources.empty() && sources.front().from_standard_input;
  const std::unique_ptr<Printer> printer = choose_printer(
      flags.output_format, {job, job.diff || filters ? messages : output, messages, flags.quiet});

  Summary summary;
  Unmatched unmatched;
  std::vector<Snapshot> snapshots;
  const auto show = [&](const FileResult& result) {
    printer->add(result);
    if (!job.report_path.empty()) snapshots.push_back(*result.snapshot);
  };
  for_each_in_order(sources.size(), [&](std::size_t index) {
    return [&, result = process_file(sources[index], job)] {
      job.diff ? output.write_patch(result.output) : output.write(result.output);
      show(result);
      summary.add(result);
      unmatched.add(result);
    };
  });
  for (const FileResult& result : unmatched.results(job)) {
    show(result);
    if (result.status == FileStatus::kFailed) summary.add(result);
  }
  printer->finish(summary);
  if (!job.report_path.empty()) write_output(job.report_path, Json(build_report(snapshots)).dump());
  return summary.exit_code(job);
}

}  // namespace

Command source_command(Command command, std::shared_ptr<const Job> job) {
  const auto flags = std::make_shared<SharedFlags>();
  command.operands = "[PATH...]";
  command.details +=
      "\n\nA PATH is a file, a folder to search for *.py (by default the current one), or `-` for\n"
      "standard input. Settings come from the nearest epweave.toml or pyproject.toml upward.\n\n"
      "Exit code: 0 done or nothing to do, ";
  command.details +=
      job->action == Action::kExplain ? "2 error." : "1 --diff or --check found changes, 2 error.";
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
  command.run = [job = std::move(job), flags](const std::vector<std::string>& paths) {
    return run_job(*job, paths, *flags);
  };
  return command;
}

Option diff_option(Job& job) {
  return {"--diff", &job.diff, "Print a patch for `git apply`, and write nothing"};
}

Option check_option(Job& job) {
  return {"--check", &job.check, "List the files that would change, and write nothing"};
}

Option records_option(Job& job) {
  return {"--records", &job.records_path, "Go by what `python -m epweave record` saw, not by rules",
          "FILE"};
}

Option strict_option(Job& job) {
  return {"--strict", &job.options.strict, "Make a refused block an error, not a warning"};
}

}  // namespace epweave
