#include "cli/process.h"

#include <algorithm>

#include "cli/codes.h"
#include "cli/disk.h"
#include "cli/failure.h"
#include "cli/paths.h"
#include "cli/replace_file.h"
#include "text/diff.h"
#include "text/strings.h"

namespace epweave {
namespace {

bool has_errors(const std::vector<Finding>& findings) {
  return std::ranges::count(findings, Severity::kError, &Finding::severity) > 0;
}

// transformers generates modeling_x.py from modular_x.py, and says so in a comment at the top.
std::optional<std::string> modular_origin(const std::string& path, std::string_view text) {
  constexpr std::string_view kOrigin = "modular_";
  constexpr std::string_view kProduct = "modeling_";
  const std::string_view own_name = file_name_of(path);
  std::vector<std::string> names;
  if (own_name.starts_with(kProduct)) {
    names.push_back(concat(kOrigin, own_name.substr(kProduct.size())));
  }
  for (std::size_t at = line_begin(text, 0); text.substr(at).starts_with('#');
       at = next_line(text, at)) {
    const std::string_view line = text.substr(at, line_end(text, at) - at);
    const std::size_t begin = line.find(kOrigin, line.find("generated from"));
    const std::size_t end = line.find(".py", begin);
    if (end != std::string_view::npos) names.emplace_back(line.substr(begin, end + 3 - begin));
  }
  for (const std::string& name : names) {
    if (name != own_name && kind_of(concat(folder_of(path), name)) == FileKind::kFile) return name;
  }
  return std::nullopt;
}

void transform_text(const Job& job, std::string_view text, FileResult& result) {
  const Source& source = *result.source;
  const Pipeline& pipeline = *source.project->pipeline;
  SourceOutcome outcome =
      job.action == Action::kRevert
          ? pipeline.revert(text, job.options)
          : pipeline.rewrite(text, job.options, source.path, source.project->settings.boundaries);
  result.matched = std::move(outcome.matched);
  result.blocks = std::move(outcome.blocks);
  result.findings = std::move(outcome.findings);
  if (outcome.edits.empty()) return;

  result.status = FileStatus::kChanged;
  if (job.diff) {
    // The real path, since git does not patch through a symbolic link.
    result.output = unified_diff(relative_path(source.path), text, outcome.edits);
  } else if (job.writes() && source.from_standard_input) {
    result.output = std::move(outcome.text);
  } else if (job.writes()) {
    replace_file(source.path, text, outcome.text);
  }

  if (job.action != Action::kRewrite) return;
  if (const auto origin = modular_origin(source.path, text)) {
    const std::string cause =
        concat("this file is generated from ", *origin, ", so regeneration will erase the rewrite");
    result.findings.push_back({Severity::kWarning, codes::kGeneratedFile, {}, {}, cause});
  }
}

}  // namespace

FileResult process_file(const Source& source, const Job& job) {
  thread_local FileReader reader;
  FileResult result;
  result.source = &source;
  result.findings = source.problems;
  if (source.excluded) result.status = FileStatus::kExcluded;
  const bool wanted = source.problems.empty() && !source.excluded;

  std::string_view text;
  try {
    if (source.from_standard_input) {
      text = reader.read_standard_input();
      // An editor replaces its buffer with whatever comes back, even after an error.
      if (job.writes()) result.output = text;
    } else if (wanted) {
      text = reader.read(source.path);
    }
    if (wanted) transform_text(job, text, result);
  } catch (const Failure& failure) {
    result.findings.push_back(failure.finding());
  } catch (const std::bad_alloc&) {
    result.findings.push_back(Failure(codes::kUnexpectedFailure, "out of memory").finding());
  } catch (const std::exception& error) {
    result.findings.push_back(Failure(codes::kUnexpectedFailure, error.what()).finding());
  }

  if (has_errors(result.findings)) result.status = FileStatus::kFailed;
  std::ranges::stable_sort(result.findings, {}, &Finding::location);
  result.excerpts = excerpts_for(source.problems.empty() ? text : "", result.findings);
  return result;
}

}  // namespace epweave
