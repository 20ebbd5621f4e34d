#pragma once

#include <sys/stat.h>

#include <array>
#include <cstddef>
#include <ctime>
#include <optional>
#include <string>

namespace epweave {

// All that differs between systems. Each call takes what Linux or macOS offers, and otherwise makes
// do with POSIX. After a failure errno has the reason.

// A file in `folder` that has no name, and so vanishes with the process. -1 if there are none.
int open_unnamed_file(const std::string& folder);
bool name_unnamed_file(int descriptor, const char* path);

// Access control lists too. POSIX has neither.
bool copy_extended_attributes(const std::string& path, int target);

// Swaps two paths in one step, if the system and the file system can.
bool exchange_names(const std::string& first, const std::string& second);

// When the file's content or metadata last changed.
std::timespec change_time(const struct stat& status);

// The end to read and the end to write. Child processes inherit neither.
std::optional<std::array<int, 2>> open_pipe();

// "NAME=value" strings, up to a null pointer.
char** environment_entries();

// The real path of this program, if the system tells it.
std::optional<std::string> program_path();

std::size_t usable_cores();

}  // namespace epweave
