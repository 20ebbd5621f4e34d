#include "text/word_search.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

#include "text/strings.h"

namespace epweave {
namespace {

constexpr std::size_t kLanes = 16;
using Lanes = unsigned char __attribute__((vector_size(kLanes)));

// Setting this bit folds the case of letters. It also merges some other bytes, so hits are checked.
constexpr unsigned char kCaseBit = 0x20U;

Lanes folded_lanes(const char* at) {
  Lanes lanes;
  std::memcpy(&lanes, at, kLanes);
  return lanes | kCaseBit;
}

bool starts_within(std::string_view text, std::size_t begin, std::size_t end,
                   std::string_view word) {
  const auto alike = [](char a, char b) { return to_lower(a) == to_lower(b); };
  return !std::ranges::search(text.substr(begin, end - begin + word.size() - 1), word, alike)
              .empty();
}

bool contains_word(std::string_view text, std::string_view word) {
  constexpr std::size_t kBlock = 4 * kLanes;
  const std::size_t middle = word.size() / 2;
  const std::size_t last = word.size() - 1;
  const auto folded = [&](std::size_t i) {
    return (Lanes{} + static_cast<unsigned char>(word[i])) | kCaseBit;
  };
  const std::array<Lanes, 3> wanted{folded(0), folded(middle), folded(last)};
  std::size_t at = 0;
  for (; at + kBlock + last <= text.size(); at += kBlock) {
    Lanes hits{};
#pragma GCC unroll 4
    for (std::size_t lane = 0; lane < kBlock; lane += kLanes) {
      const char* const here = &text[at + lane];
      const Lanes unlike = (folded_lanes(here) ^ wanted[0]) |
                           (folded_lanes(here + middle) ^ wanted[1]) |
                           (folded_lanes(here + last) ^ wanted[2]);
      hits |= reinterpret_cast<Lanes>(unlike == 0);
    }
    std::array<std::uint64_t, 2> halves{};
    std::memcpy(halves.data(), &hits, kLanes);
    if ((halves[0] | halves[1]) != 0 && starts_within(text, at, at + kBlock, word)) return true;
  }
  return starts_within(text, at, text.size(), word);
}

}  // namespace

bool contains_any_word(std::string_view text, std::span<const std::string> words) {
  return std::ranges::any_of(words, [&](const auto& word) { return contains_word(text, word); });
}

}  // namespace epweave
