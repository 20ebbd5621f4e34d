#include "cli/build/unmatched.h"

#include <algorithm>

#include "cli/io/paths.h"
#include "contract/error.h"
#include "text/strings.h"

namespace epweave {

void Unmatched::add(const FileResult& result) {
  const Project* project = result.source->project;
  if (project != nullptr && std::ranges::find(projects_, project) == projects_.end())
    projects_.push_back(project);
  for (const BlockSummary& block : result.blocks) {
    if (block.state == BlockState::kSkipped || block.state == BlockState::kObsolete) continue;
    classes_.insert(block.class_name);
    classes_.insert(block.class_name.substr(block.class_name.rfind('.') + 1));
  }
  for (const RequestedModule& module : result.matched) {
    declarations_.insert(module.declarations.begin(), module.declarations.end());
    records_.insert(module.record);
  }
}

std::vector<FileResult> Unmatched::results(const Invocation& invocation) {
  std::vector<FileResult> results;
  if (invocation.action == Action::kRevert) return results;
  const bool knows_modules =
      invocation.options.records != nullptr || invocation.options.plan != nullptr;
  for (const Project* project : projects_) {
    std::vector<Finding> findings;
    std::vector<std::string> entries;
    for (const Declaration& declaration : project->settings.boundaries) {
      if (declarations_.contains(&declaration)) continue;
      entries.push_back(declaration.label());
      const bool unresolved = !declaration.pattern.empty() && !knows_modules;
      findings.push_back(
          {Severity::kWarning,
           codes::kUnmatched,
           declaration.location,
           {},
           concat("the boundary with ", declaration.label(), " matched nothing",
                  unresolved ? ", since a pattern needs --records or --plan" : " in these files")});
    }
    add_result(project->settings_path, std::move(findings), std::move(entries), results);
  }
  if (invocation.options.records != nullptr) {
    std::vector<Finding> findings;
    std::vector<std::string> entries;
    for (const BlockRecord& record : invocation.options.records->blocks) {
      if (records_.contains(&record)) continue;
      entries.push_back(concat(record.name, ": ", record.class_name));
      findings.push_back(
          {Severity::kWarning,
           codes::kUnmatched,
           {},
           record.class_name,
           concat("the record of `", record.name, "` matched nothing; it belongs to ",
                  record.forward ? record.forward->source_file : record.source_file)});
    }
    add_result(absolute_path(invocation.records_path), std::move(findings), std::move(entries),
               results);
  }
  if (!invocation.plan_path.empty()) {
    std::vector<Finding> findings;
    std::vector<std::string> entries;
    for (const std::string& name : *invocation.options.only_classes) {
      if (classes_.contains(name)) continue;
      entries.push_back(name);
      findings.push_back({Severity::kError,
                          codes::kPlanUnmatched,
                          {},
                          name,
                          "the plan has it as a boundary, but it is no block in these files"});
    }
    add_result(absolute_path(invocation.plan_path), std::move(findings), std::move(entries),
               results);
  }
  return results;
}

void Unmatched::add_result(const std::string& path, std::vector<Finding> findings,
                           std::vector<std::string> entries, std::vector<FileResult>& results) {
  if (findings.empty()) return;
  Source& source = sources_.emplace_back();
  source.name = relative_path(path);
  source.path = path;
  results.push_back(unmatched_result(source, std::move(findings), std::move(entries)));
}

}  // namespace epweave
