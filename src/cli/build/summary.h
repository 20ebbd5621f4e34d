#pragma once

#include <cstddef>
#include <string>

#include "cli/build/build_file.h"
#include "cli/build/invocation.h"

namespace epweave {

// The totals of one run, from which its last line and its exit code come.
struct Summary {
  std::size_t changed = 0;
  std::size_t unchanged = 0;
  std::size_t excluded = 0;
  std::size_t failed = 0;
  std::size_t blocks = 0;
  std::size_t refused = 0;

  void add(const FileResult& result);
  [[nodiscard]] std::string line(const Invocation& invocation) const;
  [[nodiscard]] int exit_code(const Invocation& invocation) const;
};

}  // namespace epweave
