#include "cli/io/disk.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <memory>

#include "cli/io/descriptor.h"
#include "contract/codes.h"
#include "syntax/bounds.h"

namespace epweave {
namespace {

FileKind kind_of_mode(mode_t mode) {
  if (S_ISREG(mode)) return FileKind::kFile;
  if (S_ISDIR(mode)) return FileKind::kFolder;
  return S_ISLNK(mode) ? FileKind::kLink : FileKind::kOther;
}

Error oversized() {
  return {codes::kOversizedFile,
          concat("the file is larger than the limit of ", limits::kFileBytes >> 20U, " MiB")};
}

struct CloseFolder {
  void operator()(DIR* folder) const { ::closedir(folder); }
};

}  // namespace

std::string_view FileReader::read(const std::string& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC));
  struct stat status{};
  if (!file.is_open() || ::fstat(file.get(), &status) != 0) {
    throw system_failure(errno == ENOENT ? codes::kMissingPath : codes::kUnreadable,
                         "cannot read the file");
  }
  if (!S_ISREG(status.st_mode)) throw Error(codes::kNotAFile, "this is not a regular file");
  const auto size = static_cast<std::size_t>(status.st_size);
  if (size > limits::kFileBytes) throw oversized();
  return read_to_end(file.get(), size);
}

std::string_view FileReader::read_stream(int descriptor) { return read_to_end(descriptor, 0); }

std::string_view FileReader::read_to_end(int descriptor, std::size_t expected_size) {
  constexpr std::size_t kSmallestBuffer = 1U << 16U;
  for (std::size_t size = 0;;) {
    if (buffer_.size() <= std::max(size, expected_size)) {
      buffer_.resize(
          std::min(std::max({expected_size, 2 * size, kSmallestBuffer}), limits::kFileBytes) + 1);
    }
    const ssize_t count = ::read(descriptor, buffer_.data() + size, buffer_.size() - size);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw system_failure(codes::kUnreadable, "cannot read the file");
    size += static_cast<std::size_t>(count);
    if (size > limits::kFileBytes) throw oversized();
    // There was room for more than the expected size, so getting exactly that shows the end.
    if (count == 0 || size == expected_size) return {buffer_.data(), size};
  }
}

FileKind kind_of(const std::string& path) {
  struct stat status{};
  return ::stat(path.c_str(), &status) == 0 ? kind_of_mode(status.st_mode) : FileKind::kMissing;
}

std::vector<FolderEntry> list_folder(const std::string& path) {
  const std::unique_ptr<DIR, CloseFolder> folder(::opendir(path.c_str()));
  if (!folder) throw system_failure(codes::kUnreadable, "cannot list the folder");
  std::vector<FolderEntry> entries;
  while (true) {
    errno = 0;
    const dirent* entry = ::readdir(folder.get());  // NOLINT(concurrency-mt-unsafe): not shared
    if (entry == nullptr && errno == 0) return entries;
    if (entry == nullptr) throw system_failure(codes::kUnreadable, "cannot list the folder");
    const std::string_view name = entry->d_name;
    if (name == "." || name == "..") continue;
    struct stat status{};
    status.st_mode = DTTOIF(entry->d_type);
    if (entry->d_type == DT_UNKNOWN) {
      ::fstatat(::dirfd(folder.get()), entry->d_name, &status, AT_SYMLINK_NOFOLLOW);
    }
    entries.push_back({std::string(name), kind_of_mode(status.st_mode)});
  }
}

std::optional<std::string> real_path(const std::string& path) {
  std::array<char, PATH_MAX> resolved{};
  if (::realpath(path.c_str(), resolved.data()) == nullptr) return std::nullopt;
  return resolved.data();
}

std::string read_whole_file(const std::string& path) {
  return about_file(path, [&] { return std::string(FileReader().read(path)); });
}

}  // namespace epweave
