#include "text/lines.h"

#include <algorithm>

namespace epweave {
namespace {

bool ends_line(char byte) { return byte == '\n' || byte == '\r'; }

}  // namespace

LineTable::LineTable(std::string_view text)
    : text_(text),
      only_lf_(text.find('\r') == std::string_view::npos),
      starts_{line_begin(text, 0)} {}

Location LineTable::locate(std::size_t offset) {
  offset = std::clamp(offset, starts_.front(), text_.size());
  while (starts_.back() <= offset) {
    const std::size_t from = starts_.back();
    const std::size_t end = only_lf_ ? text_.find('\n', from) : line_end(text_, from);
    starts_.push_back(end < text_.size() ? next_line(text_, end) : std::string_view::npos);
  }
  const auto after = std::ranges::upper_bound(starts_, offset);
  const std::size_t start = *(after - 1);
  const auto characters = std::ranges::count_if(text_.substr(start, offset - start), [](char byte) {
    return (static_cast<unsigned char>(byte) & 0xC0U) != 0x80U;
  });
  return {.line = static_cast<std::size_t>(after - starts_.begin()),
          .column = static_cast<std::size_t>(characters) + 1};
}

std::size_t line_begin(std::string_view text, std::size_t offset) {
  while (offset > 0 && !ends_line(text[offset - 1])) --offset;
  return offset == 0 && text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : offset;
}

std::size_t line_end(std::string_view text, std::size_t offset) {
  while (offset < text.size() && !ends_line(text[offset])) ++offset;
  return offset;
}

std::size_t next_line(std::string_view text, std::size_t offset) {
  const std::size_t end = line_end(text, offset);
  if (end >= text.size()) return text.size();
  return end + (text.substr(end, 2) == "\r\n" ? 2 : 1);
}

std::string_view newline_near(std::string_view text, std::size_t offset) {
  const std::size_t end = line_end(text, offset);
  if (end < text.size()) return text.substr(end, next_line(text, end) - end);
  const std::string_view above = text.substr(0, line_begin(text, end));
  if (above.ends_with("\r\n")) return "\r\n";
  return above.ends_with('\r') ? "\r" : "\n";
}

bool is_blank_line(std::string_view text, std::size_t offset) {
  const std::size_t first = text.find_first_not_of(" \t\f", offset);
  return first == std::string_view::npos || ends_line(text[first]);
}

}  // namespace epweave
