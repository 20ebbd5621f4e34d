#include "cli/settings/project.h"

#include <algorithm>

#include "cli/io/disk.h"
#include "cli/io/paths.h"
#include "contract/error.h"
#include "text/strings.h"

namespace epweave {
namespace {

std::vector<RuleFile> read_rule_folder(const Setting<std::string>& folder) {
  std::string path = folder.value;
  try {
    std::vector<FolderEntry> entries = list_folder(path);
    std::ranges::sort(entries, {}, &FolderEntry::name);
    std::vector<RuleFile> rules;
    for (const FolderEntry& entry : entries) {
      if (entry.name.starts_with('.') || !entry.name.ends_with(".toml")) continue;
      path = folder.value + entry.name;
      rules.push_back({relative_path(path), std::string(FileReader().read(path))});
    }
    if (rules.empty()) throw Error(codes::kBadRules, "the folder holds no .toml file");
    return rules;
  } catch (const std::runtime_error& error) {
    throw Error(codes::kBadRules, concat(relative_path(path), ": ", error.what()), folder.location);
  }
}

Rewriter rewriter_for(const Settings& settings) {
  std::vector<RuleFile> rules;
  for (const auto& folder : settings.rule_folders) {
    for (RuleFile& rule : read_rule_folder(folder)) rules.push_back(std::move(rule));
  }
  return Rewriter(rules);
}

}  // namespace

bool Project::excludes(std::string_view path, bool is_folder) const {
  if (path.ends_with('/')) path.remove_suffix(1);
  path.remove_prefix(folder_of(settings_path).size());
  return settings.exclude.verdict(path, is_folder).value_or(false);
}

Projects::Projects() { projects_.emplace_back().rewriter.emplace(); }

Scope Projects::scope_of_folder(std::string_view folder) {
  const std::scoped_lock lock(mutex_);
  return find_scope(folder);
}

Scope Projects::scope_of_file(std::string_view path) {
  const Scope scope = scope_of_folder(folder_of(path));
  return {scope.project, scope.excluded || scope.project->excludes(path, false)};
}

Scope Projects::find_scope(std::string_view folder) {
  if (folder.empty()) return {&projects_.front(), false};
  if (const auto known = scopes_.find(folder); known != scopes_.end()) return known->second;

  Scope scope = find_scope(folder_of(folder));
  scope.excluded = scope.excluded || scope.project->excludes(folder, true);
  // Broken settings hold for everything below them, since they may have meant to exclude it.
  if (!scope.project->problem) {
    if (const Project* nearer = load(folder)) scope.project = nearer;
  }
  scopes_.emplace(folder, scope);
  return scope;
}

const Project* Projects::load(std::string_view folder) {
  for (const std::string_view name : {kOwnSettingsFile, kSharedSettingsFile}) {
    Project project;
    project.settings_path = concat(folder, name);
    if (kind_of(project.settings_path) == FileKind::kMissing) continue;
    try {
      std::optional<Settings> settings =
          parse_settings(project.settings_path, FileReader().read(project.settings_path));
      if (!settings) continue;
      project.settings = std::move(*settings);
      project.rewriter = rewriter_for(project.settings);
    } catch (const Error& failure) {
      project.problem = failure.finding();
    }
    return &projects_.emplace_back(std::move(project));
  }
  return nullptr;
}

}  // namespace epweave
