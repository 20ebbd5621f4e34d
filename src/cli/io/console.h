#pragma once

#include <cstdint>
#include <cstdio>
#include <string>
#include <string_view>

namespace epweave {

enum class Tint : std::uint8_t { kBold = 1, kRed = 31, kGreen = 32, kYellow = 33, kCyan = 36 };

// Standard output or standard error.
class Console {
 public:
  // `color` is "always", "never" or "auto", which means a terminal, unless NO_COLOR is set.
  explicit Console(std::FILE* stream, std::string_view color = "auto");

  void write(std::string_view text) const;
  void write_patch(std::string_view patch) const;
  [[nodiscard]] std::string tinted(Tint tint, std::string_view text) const;

 private:
  std::FILE* stream_;
  bool colored_;
};

// Flushes standard output, and tells whether everything sent there arrived. A reader that stopped
// early, as `head` does, has all it wanted.
bool flush_standard_output();

}  // namespace epweave
