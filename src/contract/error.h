#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>
#include <utility>

#include "contract/codes.h"
#include "contract/finding.h"

namespace epweave {

// Trouble with the user's input. Whoever catches it decides how much work it ends.
class Error : public std::runtime_error {
 public:
  Error(const Code& code, const std::string& cause, std::string path = {}, Location location = {})
      : std::runtime_error(cause), code_(code), path_(std::move(path)), location_(location) {}
  Error(const Code& code, const std::string& cause, Location location)
      : Error(code, cause, std::string(), location) {}

  [[nodiscard]] const Code& code() const { return code_; }
  // Empty if the code that threw did not know which file it was reading.
  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] Location location() const { return location_; }
  [[nodiscard]] Finding finding() const { return {Severity::kError, code_, location_, {}, what()}; }

 private:
  Code code_;
  std::string path_;
  Location location_;
};

// In Python source the place is a byte offset, and only the catcher counts lines.
class OffsetError : public Error {
 public:
  OffsetError(const Code& code, std::size_t offset, const std::string& cause)
      : Error(code, cause), offset_(offset) {}

  [[nodiscard]] std::size_t offset() const { return offset_; }

 private:
  std::size_t offset_;
};

// Ends the work on a file that is not Python, or that is past one of the limits.
struct SourceError : OffsetError {
  using OffsetError::OffsetError;
};

// Ends the work on one class. The rest of the file is still examined.
struct Refusal : OffsetError {
  using OffsetError::OffsetError;
};

// Gives `path` to any Error that `work` throws without one.
template <typename Work>
auto about_file(const std::string& path, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    if (!error.path().empty()) throw;
    throw Error(error.code(), error.what(), path, error.location());
  }
}

}  // namespace epweave
