#include "cli/io/output_files.h"

#include <fcntl.h>

#include <cstdio>

#include "cli/io/descriptor.h"
#include "cli/io/disk.h"
#include "cli/io/exit.h"
#include "cli/io/paths.h"
#include "contract/error.h"

namespace epweave {
namespace {

void write_to(const std::string& path, int flags, std::string_view content) {
  const Descriptor file(::open(path.c_str(), flags, 0666));
  if (!file.is_open()) throw system_failure(codes::kWriteFailed, "cannot create the file");
  while (!content.empty()) {
    const ssize_t count = ::write(file.get(), content.data(), content.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw system_failure(codes::kWriteFailed, "cannot write the file");
    content.remove_prefix(static_cast<std::size_t>(count));
  }
  if (::fsync(file.get()) != 0 && errno != EINVAL) {
    throw system_failure(codes::kWriteFailed, "cannot write the file");
  }
}

}  // namespace

void check_output_name(const std::string& path) {
  if (path.ends_with(".py") || path.ends_with(".safetensors") ||
      file_name_of(path) == "config.json") {
    throw UsageError(
        concat('`', path, "` is named like part of a model, so it is not overwritten"));
  }
  if (kind_of(path) == FileKind::kFolder) throw UsageError(concat('`', path, "` is a folder"));
}

void create_file(const std::string& path, std::string_view content) {
  write_to(path, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, content);
}

void write_output(const std::string& path, std::string_view content) {
  const std::string target = real_path(path).value_or(path);
  const std::string draft = concat(folder_of(target), ".epweave-", ::getpid(), ".tmp");
  try {
    if (kind_of(path) == FileKind::kOther)
      return write_to(path, O_WRONLY, content);  // Such as a pipe.
    ::unlink(draft.c_str());
    create_file(draft, content);
    if (::rename(draft.c_str(), target.c_str()) != 0) {
      throw system_failure(codes::kWriteFailed, "cannot move the new file into place");
    }
  } catch (const Error& failure) {
    ::unlink(draft.c_str());
    throw Error(failure.code(), failure.what(), path);
  }
}

}  // namespace epweave
