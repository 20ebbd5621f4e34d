#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace epweave {

// Everything here that cannot do its job throws Error.

// Reads whole files into one buffer. A result lasts until the next call.
class FileReader {
 public:
  std::string_view read(const std::string& path);
  std::string_view read_stream(int descriptor);

 private:
  std::string_view read_to_end(int descriptor, std::size_t expected_size);

  std::string buffer_;
};

enum class FileKind : std::uint8_t { kMissing, kFile, kFolder, kLink, kOther };

// What `path` leads to, after any symbolic links.
FileKind kind_of(const std::string& path);

struct FolderEntry {
  std::string name;
  FileKind kind = FileKind::kOther;
};

// In no particular order, and without following links.
std::vector<FolderEntry> list_folder(const std::string& path);

// Absolute, with every symbolic link resolved. On failure errno has the reason.
std::optional<std::string> real_path(const std::string& path);

// Its errors carry the path.
std::string read_whole_file(const std::string& path);

}  // namespace epweave
