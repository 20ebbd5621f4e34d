#include "cli/io/platform.h"

#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstdint>
#include <cstdio>
#include <thread>

#include "cli/io/descriptor.h"
#include "cli/io/disk.h"
#include "text/strings.h"

#if HAVE_LISTXATTR
#include <sys/xattr.h>
#endif
#if HAVE_FCOPYFILE
#include <copyfile.h>
#endif
#if HAVE_NSGETEXECUTABLEPATH
#include <mach-o/dyld.h>
#endif

extern "C" char** environ;  // POSIX leaves this declaration to the program.

namespace epweave {

#if HAVE_O_TMPFILE
namespace {
std::string handle_of(int descriptor) { return concat("/proc/self/fd/", descriptor); }
}  // namespace

int open_unnamed_file(const std::string& folder) {
  const int descriptor = ::open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0600);
  if (descriptor < 0 || ::access(handle_of(descriptor).c_str(), F_OK) == 0) return descriptor;
  ::close(descriptor);  // Without /proc it could never get a name.
  return -1;
}

bool name_unnamed_file(int descriptor, const char* path) {
  return ::linkat(AT_FDCWD, handle_of(descriptor).c_str(), AT_FDCWD, path, AT_SYMLINK_FOLLOW) == 0;
}
#else
int open_unnamed_file(const std::string& /*folder*/) { return -1; }
bool name_unnamed_file(int /*descriptor*/, const char* /*path*/) { return false; }
#endif

#if HAVE_FCOPYFILE
bool copy_extended_attributes(const std::string& path, int target) {
  const Descriptor source(::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  return source.is_open() &&
         (::fcopyfile(source.get(), target, nullptr, COPYFILE_ACL | COPYFILE_XATTR) == 0 ||
          errno == ENOTSUP);
}
#elif HAVE_LISTXATTR
namespace {
// Calls a function of the xattr family, which first tells the size of its answer.
std::string attribute_bytes(const auto& query) {
  std::string bytes(static_cast<std::size_t>(std::max<ssize_t>(query(nullptr, 0), 0)), '\0');
  bytes.resize(static_cast<std::size_t>(std::max<ssize_t>(query(bytes.data(), bytes.size()), 0)));
  return bytes;
}
}  // namespace

bool copy_extended_attributes(const std::string& path, int target) {
  ::fremovexattr(target, "system.posix_acl_access");  // Inherited from the folder, if at all.
  const std::string names =
      attribute_bytes([&](char* out, size_t size) { return ::listxattr(path.c_str(), out, size); });
  for (std::size_t at = 0; at < names.size(); at = names.find('\0', at) + 1) {
    const char* name = names.c_str() + at;
    const std::string value = attribute_bytes(
        [&](char* out, size_t size) { return ::getxattr(path.c_str(), name, out, size); });
    // Security labels are the system's to give.
    if (::fsetxattr(target, name, value.data(), value.size(), 0) != 0 &&
        !std::string_view(name).starts_with("security.")) {
      return false;
    }
  }
  return true;
}
#else
bool copy_extended_attributes(const std::string& /*path*/, int /*target*/) { return true; }
#endif

bool exchange_names([[maybe_unused]] const std::string& first,
                    [[maybe_unused]] const std::string& second) {
#if HAVE_RENAMEAT2
  return ::renameat2(AT_FDCWD, first.c_str(), AT_FDCWD, second.c_str(), RENAME_EXCHANGE) == 0;
#elif HAVE_RENAMEX_NP
  return ::renamex_np(first.c_str(), second.c_str(), RENAME_SWAP) == 0;
#else
  return false;
#endif
}

std::timespec change_time(const struct stat& status) {
#ifdef __APPLE__
  return status.st_ctimespec;
#else
  return status.st_ctim;
#endif
}

std::optional<std::array<int, 2>> open_pipe() {
  std::array<int, 2> ends{};
#if HAVE_PIPE2
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) return std::nullopt;
#else
  // A child that another thread starts in between only delays the end of this pipe.
  if (::pipe(ends.data()) != 0) return std::nullopt;
  for (const int end : ends) ::fcntl(end, F_SETFD, FD_CLOEXEC);
#endif
  return ends;
}

char** environment_entries() { return environ; }

std::optional<std::string> program_path() {
#if HAVE_NSGETEXECUTABLEPATH
  std::array<char, PATH_MAX> path{};
  std::uint32_t size = path.size();
  return ::_NSGetExecutablePath(path.data(), &size) == 0 ? real_path(path.data()) : std::nullopt;
#else
  return real_path("/proc/self/exe");
#endif
}

std::size_t usable_cores() {
#if HAVE_SCHED_GETAFFINITY
  cpu_set_t allowed;
  if (::sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::max(1U, std::thread::hardware_concurrency());
}

}  // namespace epweave
