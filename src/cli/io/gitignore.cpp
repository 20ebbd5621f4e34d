#include "cli/io/gitignore.h"

#include "cli/io/disk.h"
#include "contract/error.h"
#include "text/strings.h"

namespace epweave {

GitIgnore GitIgnore::above(std::string_view folder) {
  GitIgnore rules;
  for (std::size_t slash = 0; slash + 1 < folder.size();) {
    rules = rules.inside(folder.substr(0, slash + 1));
    slash = folder.find('/', slash + 1);
    if (rules.ignores(folder.substr(0, slash), true)) rules = {};
  }
  return rules;
}

GitIgnore GitIgnore::inside(std::string_view folder) const {
  GitIgnore rules = *this;
  if (kind_of(concat(folder, ".git")) != FileKind::kMissing) {
    rules = {};
    rules.add_file(folder, ".git/info/exclude");
  }
  rules.add_file(folder, ".gitignore");
  return rules;
}

bool GitIgnore::ignores(std::string_view path, bool is_folder) const {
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
