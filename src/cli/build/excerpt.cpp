#include "cli/build/excerpt.h"

#include <algorithm>

#include "text/hash.h"
#include "text/strings.h"

namespace epweave {
namespace {

bool is_continuation(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80U; }

// The length of the UTF-8 character that starts `text`, or 0 if it is malformed or a control.
std::size_t harmless_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7F ? 1 : 0;
  if (lead < 0xC2 || lead > 0xF4) return 0;
  const std::size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  if (text.size() < length) return 0;
  char32_t point = lead & (0x7FU >> length);
  for (const char byte : text.substr(1, length - 1)) {
    if (!is_continuation(byte)) return 0;
    point = point << 6U | (static_cast<unsigned char>(byte) & 0x3FU);
  }
  const char32_t lowest = length == 2 ? 0xA0 : length == 3 ? 0x800 : 0x10000;
  const bool surrogate = point >= 0xD800 && point <= 0xDFFF;
  const bool reorders =
      (point >= 0x2028 && point <= 0x202E) || (point >= 0x2066 && point <= 0x2069);
  return point < lowest || point > 0x10FFFF || surrogate || reorders ? 0 : length;
}

std::size_t skip_characters(std::string_view line, std::size_t at, std::size_t count) {
  for (; count > 0 && at < line.size(); --count) {
    ++at;
    while (at < line.size() && is_continuation(line[at])) ++at;
  }
  return at;
}

std::string printable_source(std::string_view text) {
  std::string spaced(text);
  std::ranges::replace(spaced, '\t', ' ');
  return printable(spaced);
}

Excerpt excerpt_at(std::string_view line, std::size_t column) {
  constexpr std::size_t kMostBefore = 60;
  constexpr std::size_t kMostAfter = 80;
  const std::size_t before = std::max<std::size_t>(column, 1) - 1;
  const std::size_t begin = skip_characters(line, 0, before - std::min(before, kMostBefore));
  const std::size_t point = skip_characters(line, begin, std::min(before, kMostBefore));
  const std::size_t end = skip_characters(line, point, kMostAfter);
  const std::string head =
      concat(begin > 0 ? "..." : "", printable_source(line.substr(begin, point - begin)));
  return {
      .line = concat(head, printable_source(line.substr(point, end - point)),
                     end < line.size() ? "..." : ""),
      .caret = head.size() - static_cast<std::size_t>(std::ranges::count_if(head, is_continuation)),
  };
}

}  // namespace

std::string printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    // GitHub Actions obeys "##[" anywhere in a line of its log.
    const std::size_t length = text.starts_with("##[") ? 0 : harmless_length(text);
    if (length == 0) shown += "\\x" + hex_digits(static_cast<unsigned char>(text.front()), 2);
    shown += text.substr(0, length);
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return shown;
}

std::string printable_first(std::string_view text) {
  std::string shown = printable(text);
  // Any other byte could be part of a space, which is skipped before a command.
  const auto first =
      std::ranges::find_if(shown, [](char byte) { return byte > ' ' && byte <= '~'; });
  if (first != shown.end() && *first == ':') shown.replace(first, first + 1, "\\x3a");
  return shown;
}

std::vector<Excerpt> excerpts_for(std::string_view text, const std::vector<Finding>& findings) {
  std::vector<Excerpt> excerpts;
  std::size_t line = 1;
  std::size_t begin = line_begin(text, 0);
  for (const Finding& finding : findings) {
    for (; line < finding.location.line && begin < text.size(); ++line) {
      begin = next_line(text, begin);
    }
    const std::size_t end = line == finding.location.line ? line_end(text, begin) : begin;
    excerpts.push_back(excerpt_at(text.substr(begin, end - begin), finding.location.column));
  }
  return excerpts;
}

}  // namespace epweave
