#include "cli/planning/input_files.h"

#include <sys/stat.h>

#include "cli/io/disk.h"
#include "contract/error.h"
#include "text/strings.h"

namespace epweave {

std::string read_input_file(const std::string& path, const Code& code) {
  constexpr off_t kMostMebibytes = 16;
  struct stat status{};
  if (::stat(path.c_str(), &status) == 0 && status.st_size > kMostMebibytes * 1024 * 1024) {
    throw Error(code, concat("the file is larger than the limit of ", kMostMebibytes, " MiB"),
                path);
  }
  return read_whole_file(path);
}

Plan read_plan_file(const std::string& path) {
  return about_file(path, [&] { return parse_plan(read_input_file(path, codes::kBadPlan)); });
}

}  // namespace epweave
