#include "text/lines.h"

#include <algorithm>

namespace epweave {
namespace {

bool ends_line(char byte) { return byte == '\n' || byte == '\r'; }

}  // namespace

LineTable::LineTable(std::string_view text) : text_(text), starts_{line_begin(text, 0)} {
  const bool only_lf = text.find('\r') == std::string_view::npos;
  for (std::size_t at = 0;;) {
    at = only_lf ? text.find('\n', at) : line_end(text, at);
    if (at >= text.size()) break;
    at = next_line(text, at);
    starts_.push_back(at);
  }
}

Location LineTable::locate(std::size_t offset) const {
  offset = std::clamp(offset, starts_.front(), text_.size());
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
