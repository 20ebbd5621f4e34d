#pragma once

#include <string>

#include "contract/boundary.h"

namespace epweave {

// Reads what `python -m epweave record` wrote. Throws UsageError, naming the file and the cause.
Records read_records(const std::string& path);

}  // namespace epweave
