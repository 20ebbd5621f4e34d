#include "cli/io/paths.h"

#include <filesystem>

namespace epweave {
namespace {

const std::filesystem::path& working_directory() {
  static const std::filesystem::path directory = std::filesystem::current_path();
  return directory;
}

}  // namespace

std::string_view folder_of(std::string_view path) {
  if (path.ends_with('/')) path.remove_suffix(1);
  return path.substr(0, path.rfind('/') + 1);
}

std::string_view file_name_of(std::string_view path) { return path.substr(path.rfind('/') + 1); }

std::string as_folder(std::string path) {
  if (!path.ends_with('/')) path += '/';
  return path;
}

std::string absolute_path(const std::string& path) {
  return (working_directory() / path).lexically_normal();
}

std::string relative_path(const std::string& absolute) {
  return std::filesystem::path(absolute).lexically_relative(working_directory());
}

}  // namespace epweave
