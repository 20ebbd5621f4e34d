#pragma once

#include <string>
#include <string_view>

#include "contract/boundary.h"

namespace epweave {

// What `python -m epweave record` wrote to `path`. Both throw Error.
Records read_records(const std::string& path);
Records parse_records(std::string_view text, const std::string& path);

}  // namespace epweave
