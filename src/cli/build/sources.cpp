#include "cli/build/sources.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <tuple>
#include <utility>

#include "cli/io/descriptor.h"
#include "cli/io/disk.h"
#include "cli/io/gitignore.h"
#include "cli/io/paths.h"
#include "cli/io/thread_pool.h"
#include "contract/codes.h"
#include "engine/notebook.h"
#include "rewrite/source_format.h"

namespace epweave {
namespace {

constexpr auto kSkippedFolders = std::to_array<std::string_view>(
    {".direnv", ".eggs", ".git", ".hg", ".ipynb_checkpoints", ".mypy_cache", ".nox",
     ".pytest_cache", ".ruff_cache", ".svn", ".tox", ".venv", "__pycache__", "__pypackages__",
     "dist-packages", "node_modules", "site-packages", "venv"});

bool holds_either(const std::vector<FolderEntry>& entries, std::string_view one,
                  std::string_view other) {
  return std::ranges::any_of(
      entries, [&](const FolderEntry& entry) { return entry.name == one || entry.name == other; });
}

// A notebook is rewritten only once it has been named. From then on a search keeps it current.
bool was_rewritten(const std::string& path) {
  try {
    return FileReader().read(path).find(format::kVersionAttribute) != std::string_view::npos;
  } catch (const Error&) {
    return false;
  }
}

Source obstacle(std::string name, std::string path, const Finding& problem) {
  Source source;
  source.name = std::move(name);
  source.path = std::move(path);
  source.problems.push_back(problem);
  return source;
}

// Broken settings stand in for each file that they govern, so they are reported once.
Source source_in(const Scope& scope, std::string name, std::string path) {
  const Project& project = *scope.project;
  if (project.problem && !scope.excluded) {
    return obstacle(relative_path(project.settings_path), project.settings_path, *project.problem);
  }
  Source source;
  source.name = std::move(name);
  source.path = std::move(path);
  source.project = &project;
  source.excluded = scope.excluded;
  return source;
}

std::string without_leading_dot(std::string_view name) {
  while (name.starts_with("./")) {
    name.remove_prefix(std::min(name.find_first_not_of('/', 1), name.size()));
  }
  return std::string(name);
}

std::vector<Source> each_once_by_name(std::vector<Source> sources) {
  const auto preference = [](const Source* source) {
    return std::tuple(std::string_view(source->path), source->excluded, source->linked,
                      !source->named, std::string_view(source->name));
  };
  std::vector<Source*> order;
  order.reserve(sources.size());
  for (Source& source : sources) order.push_back(&source);
  std::ranges::sort(order, {}, preference);
  order.erase(std::ranges::unique(order, {}, &Source::path).begin(), order.end());
  std::ranges::stable_sort(order, {}, &Source::name);

  std::vector<Source> sorted;
  sorted.reserve(order.size());
  for (Source* source : order) sorted.push_back(std::move(*source));
  return sorted;
}

}  // namespace

struct SourceFinder::Folder {
  std::string name;
  std::string path;
  const Project* project = nullptr;
  GitIgnore ignored;
  bool named = false;
  bool linked = false;
};

struct SourceFinder::Harvest {
  std::vector<Source> sources;
  std::vector<Folder> folders;
};

std::vector<Source> SourceFinder::find(const std::vector<std::string>& paths) {
  Harvest found;
  for (const std::string& argument : paths) add_argument(argument, found);
  while (!found.folders.empty()) {
    const std::vector<Folder> level = std::exchange(found.folders, {});
    for_each_in_order(level.size(), [&](std::size_t index) {
      const Folder& folder = level[index];
      Harvest part;
      try {
        search(folder, part);
      } catch (const Error& failure) {
        part.sources.push_back(
            obstacle(folder.name.empty() ? "." : folder.name, folder.path, failure.finding()));
      }
      return [&found, part = std::move(part)]() mutable {
        std::ranges::move(part.sources, std::back_inserter(found.sources));
        std::ranges::move(part.folders, std::back_inserter(found.folders));
      };
    });
  }
  return each_once_by_name(std::move(found.sources));
}

Source SourceFinder::standard_input(const std::string& name) {
  Source source = resolve(without_leading_dot(name), real_path(name).value_or(absolute_path(name)));
  source.named = true;
  source.from_standard_input = true;
  return source;
}

void SourceFinder::add_argument(const std::string& argument, Harvest& found) {
  try {
    const std::optional<std::string> path = real_path(argument);
    if (!path) {
      const bool missing = errno == ENOENT || errno == ENOTDIR;
      throw system_failure(missing ? codes::kMissingPath : codes::kUnreadable,
                           "cannot open the path");
    }
    if (kind_of(*path) != FileKind::kFolder) {
      found.sources.push_back(resolve(without_leading_dot(argument), *path));
      found.sources.back().named = true;
      return;
    }
    const std::string folder = as_folder(*path);
    const Scope scope = projects_.scope_of_folder(folder);
    if (scope.excluded && !ignore_exclude_) {
      found.sources.push_back(source_in(scope, argument, folder));
      found.sources.back().named = true;
      return;
    }
    found.folders.push_back({.name = without_leading_dot(as_folder(argument)),
                             .path = folder,
                             .project = scope.project,
                             .ignored = GitIgnore::above(folder),
                             .named = true,
                             .linked = as_folder(absolute_path(argument)) != folder});
  } catch (const Error& failure) {
    // Not absolute_path: "missing/../model.py" must not displace "model.py".
    found.sources.push_back(obstacle(argument, argument, failure.finding()));
  }
}

void SourceFinder::search(const Folder& folder, Harvest& found) {
  // The listing tells which special files are worth opening, so most folders cost no other call.
  const std::vector<FolderEntry> entries = list_folder(folder.path);
  if (!folder.named && holds_either(entries, "pyvenv.cfg", "conda-meta")) return;
  const Project* project = holds_either(entries, kOwnSettingsFile, kSharedSettingsFile)
                               ? projects_.scope_of_folder(folder.path).project
                               : folder.project;
  const GitIgnore ignored = holds_either(entries, ".gitignore", ".git")
                                ? folder.ignored.inside(folder.path)
                                : folder.ignored;

  for (const auto& [entry, kind] : entries) {
    const bool is_folder = kind == FileKind::kFolder;
    const bool is_notebook = !is_folder && is_notebook_name(entry);
    if (is_folder ? std::ranges::count(kSkippedFolders, entry) > 0
                  : !entry.ends_with(".py") && !is_notebook) {
      continue;
    }
    std::string name = folder.name + entry;
    std::string path = folder.path + entry;
    if (ignored.ignores(path, is_folder)) continue;
    if (!ignore_exclude_ && project->excludes(path, is_folder)) continue;
    if (is_notebook && !was_rewritten(path)) continue;

    if (is_folder) {
      found.folders.push_back({name + '/', path + '/', project, ignored, false, folder.linked});
    } else if (kind == FileKind::kFile && !folder.linked) {
      found.sources.push_back(source_in({project, false}, std::move(name), std::move(path)));
    } else if (kind_of(path) == FileKind::kFile) {  // Editors' lock files are dangling links.
      Source source = resolve(std::move(name), real_path(path).value_or(path));
      if (!source.excluded) found.sources.push_back(std::move(source));
    }
  }
}

// A file reached through a link has two places, and may be excluded in either.
Source SourceFinder::resolve(std::string name, std::string path) {
  Scope scope = projects_.scope_of_file(path);
  const std::string spelled = absolute_path(name);
  const bool linked = spelled != path;
  if (linked) {
    const Scope seen = projects_.scope_of_file(spelled);
    scope.excluded = scope.excluded || seen.excluded;
    if (seen.project->problem || scope.project->settings_path.empty()) scope.project = seen.project;
  }
  scope.excluded = scope.excluded && !ignore_exclude_;
  Source source = source_in(scope, std::move(name), std::move(path));
  source.linked = linked;
  return source;
}

}  // namespace epweave
