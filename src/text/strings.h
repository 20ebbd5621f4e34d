#pragma once

#include <algorithm>
#include <concepts>
#include <initializer_list>
#include <string>
#include <string_view>

namespace epweave {

inline void append_part(std::string& out, std::string_view part) { out += part; }
inline void append_part(std::string& out, char part) { out += part; }
void append_part(std::string& out, std::integral auto part) { out += std::to_string(part); }

// Joins strings, characters and integers. (GCC 12 has no <format>.)
template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::string out;
  (append_part(out, parts), ...);
  return out;
}

inline bool is_one_of(std::string_view word, std::initializer_list<std::string_view> choices) {
  return std::ranges::find(choices, word) != choices.end();
}

constexpr bool is_digit(char byte) { return byte >= '0' && byte <= '9'; }

// A letter, digit or underscore of ASCII, whatever the locale.
constexpr bool is_word_byte(char byte) {
  return (byte >= 'a' && byte <= 'z') || byte == '_' || (byte >= 'A' && byte <= 'Z') ||
         is_digit(byte);
}

constexpr char to_lower(char byte) {
  return byte >= 'A' && byte <= 'Z' ? static_cast<char>(byte - 'A' + 'a') : byte;
}

template <typename Range>
std::string join(const Range& parts, std::string_view separator) {
  std::string out;
  std::string_view before;
  for (const auto& part : parts) {
    out += before;
    append_part(out, part);
    before = separator;
  }
  return out;
}

}  // namespace epweave
