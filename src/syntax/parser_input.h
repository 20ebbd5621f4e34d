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
// lines without code are gone.
class ParserInput {
 public:
  ParserInput(std::string_view masked, std::span<const LogicalLine> lines);

  [[nodiscard]] std::string_view text() const { return text_; }
  // Where a token that starts or ends at `offset` does so in the file.
  [[nodiscard]] std::size_t in_file(std::uint32_t offset) const { return origins_.at(offset); }

 private:
  void add(char byte, std::size_t origin);
  void add_code(std::string_view masked, Span code);

  std::string text_;
  std::vector<std::uint32_t> origins_;  // For each byte, and for the end.
};

}  // namespace epweave
