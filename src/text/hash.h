#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace epweave {

// 64-bit FNV-1a. Its values are stored, so it never changes.
constexpr std::uint64_t fnv1a(std::string_view bytes) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  return hash;
}

// The lowest `count` digits.
inline std::string hex_digits(std::uint64_t value, unsigned count) {
  std::string digits;
  while (count-- > 0) digits += "0123456789abcdef"[(value >> (4 * count)) & 15U];
  return digits;
}

inline std::string percent_escape(char byte) {
  const auto value = static_cast<unsigned char>(byte);
  return {'%', "0123456789ABCDEF"[value / 16], "0123456789ABCDEF"[value % 16]};
}

}  // namespace epweave
