#pragma once

#include <concepts>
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
