#include "cli/io/gitignore.h"

#include <algorithm>

#include "cli/io/disk.h"
#include "cli/io/git.h"
#include "contract/error.h"
#include "text/strings.h"

namespace epweave {

GitIgnore GitIgnore::above(std::string_view folder) {
  GitIgnore rules;
  bool asked_for = false;
  for (std::size_t slash = 0; slash + 1 < folder.size();) {
    rules = rules.with_files_of(folder.substr(0, slash + 1));
    slash = folder.find('/', slash + 1);
    if (!rules.ignores(folder.substr(0, slash), true)) continue;
    rules = {};
    asked_for = repository_of(folder).size() <= slash;
  }
  const std::string_view root = repository_of(folder);
  if (asked_for || root.empty() || root == folder) return rules;
  return from_git(folder).value_or(rules);
}

std::optional<GitIgnore> GitIgnore::from_git(std::string_view folder) {
  auto paths = ignored_by_git(std::string(folder));
  // If the folder itself is ignored, git lists it and nothing else.
  if (!paths || *paths == std::vector{concat(folder, '.')}) return std::nullopt;
  GitIgnore rules;
  rules.listed_ = std::make_shared<const std::vector<std::string>>(std::move(*paths));
  return rules;
}

GitIgnore GitIgnore::inside(std::string_view folder) const {
  if (kind_of(concat(folder, ".git")) == FileKind::kMissing)
    return listed_ ? *this : with_files_of(folder);
  const std::optional<GitIgnore> rules = from_git(folder);
  return rules ? *rules : with_files_of(folder);
}

GitIgnore GitIgnore::with_files_of(std::string_view folder) const {
  GitIgnore rules = *this;
  if (kind_of(concat(folder, ".git")) != FileKind::kMissing) {
    rules = {};
    rules.add_file(folder, ".git/info/exclude");
  }
  rules.add_file(folder, ".gitignore");
  return rules;
}

bool GitIgnore::ignores(std::string_view path, bool is_folder) const {
  if (listed_) return std::ranges::binary_search(*listed_, path);
  for (const Layer* layer = innermost_.get(); layer != nullptr; layer = layer->outer.get()) {
    const auto verdict = layer->patterns.verdict(path.substr(layer->folder_length), is_folder);
    if (verdict) return *verdict;
  }
  return false;
}

void GitIgnore::add_file(std::string_view folder, std::string_view name) {
  const std::string path = concat(folder, name);
  if (kind_of(path) != FileKind::kFile) return;
  Layer layer{innermost_, folder.size(), {}};
  try {
    layer.patterns.add_lines(FileReader().read(path));
  } catch (const Error& failure) {
    throw Error(failure.code(), concat(path, ": ", failure.what()));
  }
  innermost_ = std::make_shared<const Layer>(std::move(layer));
}

}  // namespace epweave
