#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/edit.h"

namespace epweave {

// The patch that takes `source` to the result of `edits` (sorted and disjoint), for `git apply` or
// `patch -p1`. Empty if the edits change nothing. Linear in the size of the source and the edits.
std::string unified_diff(std::string_view path, std::string_view source,
                         const std::vector<Edit>& edits);

}  // namespace epweave
