#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace epweave {

// Sixteen bytes, handled at once on any processor that can. Comparing sets all of a lane's bits.
inline constexpr std::size_t kLanes = 16;
using Lanes = unsigned char __attribute__((vector_size(kLanes)));

// Setting this bit folds the case of letters. It also merges some other bytes.
inline constexpr unsigned char kCaseBit = 0x20U;

inline Lanes lanes_at(const char* at) {
  Lanes lanes;
  std::memcpy(&lanes, at, kLanes);
  return lanes;
}

inline bool any_lane(auto compared) {
  const auto halves = std::bit_cast<std::array<std::uint64_t, 2>>(compared);
  return (halves[0] | halves[1]) != 0;
}

// kLanes if none is set.
inline std::size_t first_lane(auto compared) {
  const auto halves = std::bit_cast<std::array<std::uint64_t, 2>>(compared);
  const auto unset = [](std::uint64_t half) -> std::size_t {
    constexpr bool kLittle = std::endian::native == std::endian::little;
    return (kLittle ? std::countr_zero(half) : std::countl_zero(half)) / 8;
  };
  const std::size_t low = unset(halves[0]);
  return low + ((low / 8) * unset(halves[1]));
}

// The offset of the first byte from `at` that `stops`. One must, kLanes or more before the end.
inline std::size_t scan_until(const char* bytes, std::size_t at, const auto& stops) {
  for (;; at += kLanes) {
    const std::size_t lane = first_lane(stops(lanes_at(bytes + at)));
    if (lane < kLanes) return at + lane;
  }
}

}  // namespace epweave
