#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace epweave {

// A file that is not Python, or that is past one of the limits.
class SourceError : public std::runtime_error {
 public:
  enum class Kind : std::uint8_t {
    kSyntax,
    kIndentation,
    kConflict,
    kEncoding,
    kTruncated,
    kLimit
  };

  SourceError(Kind kind, std::size_t offset, const std::string& cause)
      : std::runtime_error(cause), kind_(kind), offset_(offset) {}

  [[nodiscard]] Kind kind() const { return kind_; }
  [[nodiscard]] std::size_t offset() const { return offset_; }

 private:
  Kind kind_;
  std::size_t offset_;
};

}  // namespace epweave
