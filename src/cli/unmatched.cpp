#include "cli/unmatched.h"

#include <algorithm>

#include "cli/paths.h"
#include "contract/codes.h"
#include "text/strings.h"

namespace epweave {

void Unmatched::add(const FileResult& result) {
  const Project* project = result.source->project;
  if (project != nullptr && std::ranges::find(projects_, project) == projects_.end())
    projects_.push_back(project);
  for (const RequestedModule& module : result.matched) {
    declarations_.insert(module.declarations.begin(), module.declarations.end());
    records_.insert(module.record);
  }
}

std::vector<FileResult> Unmatched::results(const Job& job) {
  std::vector<FileResult> results;
  if (job.action == Action::kRevert) return results;
  const bool knows_modules = job.options.records != nullptr || job.options.plan != nullptr;
  for (const Project* project : projects_) {
    std::vector<Finding> findings;
    for (const Declaration& declaration : project->settings.boundaries) {
      if (declarations_.contains(&declaration)) continue;
      const bool unresolved = !declaration.pattern.empty() && !knows_modules;
      findings.push_back(
          {Severity::kWarning,
           codes::kUnmatched,
           declaration.location,
           {},
           concat("the boundary with ", declaration.label(), " matched nothing",
                  unresolved ? ", since a pattern needs --records or --plan" : " in these files")});
    }
    add_result(project->settings_path, std::move(findings), results);
  }
  if (job.options.records != nullptr) {
    std::vector<Finding> findings;
    for (const BlockRecord& record : job.options.records->blocks) {
      if (records_.contains(&record)) continue;
      findings.push_back(
          {Severity::kWarning,
           codes::kUnmatched,
           {},
           record.class_name,
           concat("the record of `", record.name, "` matched nothing; it belongs to ",
                  record.forward ? record.forward->source_file : record.source_file)});
    }
    add_result(absolute_path(job.records_path), std::move(findings), results);
  }
  return results;
}

void Unmatched::add_result(const std::string& path, std::vector<Finding> findings,
                           std::vector<FileResult>& results) {
  if (findings.empty()) return;
  Source& source = sources_.emplace_back();
  source.name = relative_path(path);
  source.path = path;
  FileResult& result = results.emplace_back();
  result.source = &source;
  result.findings = std::move(findings);
  result.excerpts = excerpts_for("", result.findings);
}

}  // namespace epweave
