#pragma once

#include <string>

#include "cli/io/disk.h"
#include "contract/error.h"
#include "plan/plan.h"

namespace epweave {

// Throws Error, with the path.
inline Plan read_plan_file(const std::string& path) {
  return about_file(path, [&] { return parse_plan(read_whole_file(path)); });
}

}  // namespace epweave
