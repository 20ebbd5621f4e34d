#include "cli/io/git.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>

#include <algorithm>

#include "cli/io/descriptor.h"
#include "cli/io/disk.h"
#include "cli/io/paths.h"
#include "cli/io/platform.h"

namespace epweave {
namespace {

// A hook is told where its repository is, which would be wrong for any other, such as a submodule.
std::vector<char*> environment_for_git() {
  std::vector<char*> kept;
  for (char** entry = environment_entries(); *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (!is_one_of(text.substr(0, text.find('=')), {"GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR",
                                                    "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY"})) {
      kept.push_back(*entry);
    }
  }
  kept.push_back(nullptr);
  return kept;
}

std::optional<std::string> output_of(std::vector<std::string> command) {
  const auto ends = open_pipe();
  if (!ends) return std::nullopt;
  Descriptor reading(ends->front());
  Descriptor writing(ends->back());
  std::vector<char*> words(command.size() + 1);
  std::ranges::transform(command, words.begin(), [](std::string& word) { return word.data(); });

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, writing.get(), STDOUT_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  pid_t child = 0;
  const int failure =
      posix_spawnp(&child, words[0], &actions, nullptr, words.data(), environment_for_git().data());
  posix_spawn_file_actions_destroy(&actions);
  writing.reset(-1);
  if (failure != 0) return std::nullopt;

  std::string output(FileReader().read_stream(reading.get()));
  int status = 0;
  if (::waitpid(child, &status, 0) != child || status != 0) return std::nullopt;
  return output;
}

}  // namespace

std::string_view repository_of(std::string_view path) {
  std::string_view folder = path.ends_with('/') ? path : folder_of(path);
  while (!folder.empty() && kind_of(concat(folder, ".git")) == FileKind::kMissing)
    folder = folder_of(folder);
  return folder;
}

std::string path_in_repository(const std::string& absolute) {
  // The repository that the command runs in comes first, since a submodule's files are in it too.
  static const std::string working(repository_of(as_folder(absolute_path("."))));
  const std::string_view root = !working.empty() && absolute.starts_with(working)
                                    ? std::string_view(working)
                                    : repository_of(absolute);
  return root.empty() ? relative_path(absolute) : absolute.substr(root.size());
}

std::optional<std::vector<std::string>> ignored_by_git(const std::string& folder) {
  // A repository's own settings could name any program as its file monitor.
  const auto output =
      output_of({"git", "-C", folder, "-c", "core.fsmonitor=false", "ls-files", "-z", "--others",
                 "--ignored", "--exclude-standard", "--directory"});
  if (!output) return std::nullopt;
  std::vector<std::string> paths;
  for (std::string_view rest = *output; !rest.empty();) {
    std::string_view name = rest.substr(0, rest.find('\0'));
    rest.remove_prefix(std::min(name.size() + 1, rest.size()));
    if (name.ends_with('/')) name.remove_suffix(1);
    paths.push_back(concat(folder, name));
  }
  std::ranges::sort(paths);
  return paths;
}

}  // namespace epweave
