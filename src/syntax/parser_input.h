#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "syntax/lexer.h"

namespace epweave {

// Masked lines at their shortest, since the parser pays for each byte more than once. The tokens
// are the same, but a name or a string's text is one letter, a gap or an indent is one space, and
// lines without code are gone. A soft keyword that serves as a name is shortened too, or the
// grammar would read `type(x).y = 1` as a type alias.
class ParserInput {
 public:
  ParserInput(std::string_view masked, std::span<const LogicalLine> lines);

  [[nodiscard]] std::string_view text() const { return text_; }
  // Where a token that starts or ends at `offset` does so in the file.
  [[nodiscard]] std::size_t in_file(std::uint32_t offset) const { return origins_.at(offset); }

  // The grammar ranks `^` above `&` and Python below, so each stands for the other.
  static char traded(char byte) {
    if (byte == '^') return '&';
    return byte == '&' ? '^' : byte;
  }

 private:
  void add(char byte, std::size_t origin);
  void add_code(std::string_view masked, Span code);

  std::string text_;
  std::vector<std::uint32_t> origins_;  // For each byte, and for the end.
};

}  // namespace epweave
