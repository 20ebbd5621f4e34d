#pragma once

#include <string>
#include <string_view>

namespace epweave {

// The path of a folder ends in a slash here, so that a name can be appended to it.

// "/a/" for both "/a/b" and "/a/b/". Empty for the root and for a bare name.
std::string_view folder_of(std::string_view path);
// "b" for "/a/b".
std::string_view file_name_of(std::string_view path);
std::string as_folder(std::string path);

// From the working directory, by text alone: symbolic links are not looked at.
std::string absolute_path(const std::string& path);
std::string relative_path(const std::string& absolute);

}  // namespace epweave
