#include "cli/planning/installed_package.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>

#include <array>

#include "cli/io/descriptor.h"
#include "cli/io/disk.h"
#include "cli/io/paths.h"
#include "cli/io/platform.h"

namespace epweave {
namespace {

// The working directory may be a downloaded model's, so nothing is imported from it.
constexpr std::string_view kQuestion =
    "import sys\n"
    "sys.path = [place for place in sys.path if place]\n"
    "import importlib.util, os\n"
    "origin = importlib.util.find_spec('transformers').origin\n"
    "os.write(1, b'\\0' + os.fsencode(os.path.dirname(origin)) + b'\\0')\n";

std::string output_of(std::string python) {
  const auto ends = open_pipe();
  if (!ends) return {};
  const Descriptor reader(ends->front());
  Descriptor writer(ends->back());
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, writer.get(), STDOUT_FILENO);
  ::posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  std::string flag = "-c";
  std::string question(kQuestion);
  const std::array<char*, 4> arguments{python.data(), flag.data(), question.data(), nullptr};
  pid_t child = 0;
  const int failure = ::posix_spawnp(&child, python.c_str(), &actions, nullptr, arguments.data(),
                                     environment_entries());
  ::posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) return {};
  writer.reset(-1);
  std::string output;
  std::array<char, 4096> part{};
  for (ssize_t count = 0; (count = ::read(reader.get(), part.data(), part.size())) > 0;) {
    output.append(part.data(), count);
  }
  ::waitpid(child, nullptr, 0);
  return output;
}

}  // namespace

std::string installed_transformers() {
  const std::string beside = concat(folder_of(program_path().value_or("/")), "python3");
  for (const std::string& python : {beside, std::string("python3")}) {
    // A start-up hook may print too, so the answer lies between two NULs.
    const std::string output = output_of(python);
    const std::size_t start = output.find('\0');
    if (start != std::string::npos) return output.c_str() + start + 1;
  }
  return {};
}

}  // namespace epweave
