#include "cli/io/replace_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <atomic>
#include <cstdio>
#include <tuple>

#include "cli/io/descriptor.h"
#include "cli/io/disk.h"
#include "cli/io/paths.h"
#include "cli/io/platform.h"
#include "contract/codes.h"

namespace epweave {
namespace {

// The new file. Where the file system allows, it has no name until just before the rename, so that
// not even a kill leaves it behind.
class Draft {
 public:
  explicit Draft(std::string_view folder) : folder_(folder), file_(open_unnamed_file(folder_)) {
    if (file_.is_open()) return;
    claim_name([&](const char* name) {
      file_.reset(::open(name, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0600));
      return file_.is_open();
    });
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() {
    if (!name_.empty()) ::unlink(name_.c_str());
  }

  [[nodiscard]] int descriptor() const { return file_.get(); }

  void write(std::string_view content) const {
    while (!content.empty()) {
      const ssize_t count = ::write(file_.get(), content.data(), content.size());
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) throw system_failure(codes::kWriteFailed, "cannot write the new file");
      content.remove_prefix(static_cast<std::size_t>(count));
    }
  }

  // Network file systems may report a full disk only here.
  void flush() const {
    if (::fsync(file_.get()) != 0 && errno != EINVAL) {
      throw system_failure(codes::kWriteFailed, "cannot write the new file");
    }
  }

  void rename_to(const std::string& path) {
    if (name_.empty()) {
      claim_name([&](const char* name) { return name_unnamed_file(file_.get(), name); });
    }
    if (::rename(name_.c_str(), path.c_str()) != 0) {
      throw system_failure(codes::kWriteFailed, "cannot move the new file into place");
    }
    name_.clear();
  }

 private:
  void claim_name(const auto& create) {
    static std::atomic<unsigned> serial;
    while (name_.empty()) {
      const std::string name = concat(folder_, ".epweave-", ::getpid(), '-', serial++, ".tmp");
      if (create(name.c_str())) {
        name_ = name;
      } else if (errno != EEXIST) {
        throw system_failure(codes::kWriteFailed, "cannot create a file in its folder");
      }
    }
  }

  std::string folder_;
  std::string name_;
  Descriptor file_;
};

Error changed_since_read() {
  return {codes::kChangedSinceRead, "another program changed the file after epweave read it"};
}

struct stat status_of(const std::string& path) {
  struct stat status{};
  if (::lstat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) throw changed_since_read();
  return status;
}

auto version_of(const struct stat& status) {
  const std::timespec changed = change_time(status);
  return std::tuple(status.st_ino, status.st_size, status.st_mode, changed.tv_sec, changed.tv_nsec);
}

void require_replaceable(const std::string& path, const struct stat& status) {
  // A rename needs no permission on the file, and root needs none at all, so ask explicitly.
  constexpr mode_t kAnyoneMayWrite = 0222;
  if ((status.st_mode & kAnyoneMayWrite) == 0) {
    throw Error(codes::kReadOnly, "the file is read-only");
  }
  if (::access(path.c_str(), W_OK) != 0) {
    throw system_failure(codes::kReadOnly, "the file is read-only");
  }
  // A rename would part it from its other names; writing in place would not be atomic, and would
  // reach into the package caches that uv and conda link from.
  if (status.st_nlink > 1) {
    throw Error(codes::kHardLinked,
                concat("the file has ", status.st_nlink, " names (hard links)"));
  }
}

void copy_metadata(const std::string& path, const struct stat& wanted, int target) {
  struct stat given{};
  ::fstat(target, &given);
  // The owner comes first, since changing it clears the set-ID bits.
  if ((given.st_uid != wanted.st_uid || given.st_gid != wanted.st_gid) &&
      ::fchown(target, wanted.st_uid, wanted.st_gid) != 0) {
    throw system_failure(codes::kOwnerNotKept, "cannot give the new file the same owner and group");
  }
  if (!copy_extended_attributes(path, target)) {
    throw system_failure(codes::kOwnerNotKept, "cannot copy its extended attributes");
  }
  // Some file systems have one fixed mode, and refuse to set even that.
  if (::fchmod(target, wanted.st_mode & ~mode_t{S_IFMT}) != 0 && given.st_mode != wanted.st_mode) {
    throw system_failure(codes::kOwnerNotKept, "cannot give the new file the same mode");
  }
}

}  // namespace

void replace_file(const std::string& path, std::string_view expected, std::string_view content) {
  const struct stat status = status_of(path);
  require_replaceable(path, status);

  Draft draft(folder_of(path));
  draft.write(content);
  copy_metadata(path, status, draft.descriptor());
  draft.flush();

  // As late as possible, and by content, since timestamps are too coarse to show every change.
  if (FileReader().read(path) != expected || version_of(status_of(path)) != version_of(status)) {
    throw changed_since_read();
  }
  draft.rename_to(path);
}

}  // namespace epweave
