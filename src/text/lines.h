#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

namespace epweave {

// Lines end as they do for Python: at LF, CRLF or a lone CR.

inline constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

// One-based; the column counts UTF-8 characters. Line 0 means the file as a whole.
struct Location {
  std::size_t line = 0;
  std::size_t column = 0;

  auto operator<=>(const Location&) const = default;
};

class LineTable {
 public:
  explicit LineTable(std::string_view text);
  [[nodiscard]] Location locate(std::size_t offset);

 private:
  std::string_view text_;
  bool only_lf_;
  std::vector<std::size_t> starts_;  // As far as has been asked.
};

// The start of the line that holds `offset`, after any byte order mark.
std::size_t line_begin(std::string_view text, std::size_t offset);
// The offset of the line end at or after `offset`, or the size of the text.
std::size_t line_end(std::string_view text, std::size_t offset);
// The start of the following line, or the size of the text.
std::size_t next_line(std::string_view text, std::size_t offset);
// The line end used by the line that holds `offset`, or by the one above if it has none.
std::string_view newline_near(std::string_view text, std::size_t offset);
// Whether the line that starts at `offset` holds only white space.
bool is_blank_line(std::string_view text, std::size_t offset);

}  // namespace epweave
