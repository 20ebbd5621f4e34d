#pragma once

#include <string>
#include <string_view>

namespace epweave {

// Gives the file at `path` (absolute, with links resolved) new content by one rename, keeping its
// mode, owner and extended attributes. Throws Error, with the file as it was, if that cannot be
// done or if the file no longer holds `expected`.
void replace_file(const std::string& path, std::string_view expected, std::string_view content);

}  // namespace epweave
