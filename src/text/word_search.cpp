#include "text/word_search.h"

#include <algorithm>
#include <array>

#include "text/lanes.h"
#include "text/strings.h"

namespace epweave {
namespace {

constexpr std::size_t kNowhere = std::string_view::npos;

std::size_t first_start(std::string_view text, std::size_t begin, std::size_t end,
                        std::string_view word) {
  const auto alike = [](char a, char b) { return to_lower(a) == to_lower(b); };
  const auto found =
      std::ranges::search(text.substr(begin, end - begin + word.size() - 1), word, alike);
  return found.empty() ? kNowhere : static_cast<std::size_t>(found.data() - text.data());
}

std::size_t find_word(std::string_view text, std::string_view word, std::size_t at = 0) {
  constexpr std::size_t kBlock = 4 * kLanes;
  const std::size_t middle = word.size() / 2;
  const std::size_t last = word.size() - 1;
  const auto folded = [&](std::size_t i) {
    return (Lanes{} + static_cast<unsigned char>(word[i])) | kCaseBit;
  };
  const std::array<Lanes, 3> wanted{folded(0), folded(middle), folded(last)};
  const auto hits = [&](std::size_t offset) {
    const char* const here = text.data() + offset;
    return (((lanes_at(here) | kCaseBit) ^ wanted[0]) |
            ((lanes_at(here + middle) | kCaseBit) ^ wanted[1]) |
            ((lanes_at(here + last) | kCaseBit) ^ wanted[2])) == 0;
  };
  while (at + kBlock + last <= text.size()) {
    if (!any_lane(hits(at) | hits(at + kLanes) | hits(at + (2 * kLanes)) |
                  hits(at + (3 * kLanes)))) {
      at += kBlock;
      continue;
    }
    while (!any_lane(hits(at))) at += kLanes;
    at += first_lane(hits(at));
    if (first_start(text, at, at + 1, word) == at) return at;
    ++at;
  }
  return first_start(text, at, text.size(), word);
}

}  // namespace

bool contains_any_word(std::string_view text, std::span<const std::string> words) {
  return std::ranges::any_of(words,
                             [&](const auto& word) { return find_word(text, word) != kNowhere; });
}

WordFinder::Answer& WordFinder::answer_for(std::string_view word) {
  const auto known = std::ranges::find(answers_, word, &Answer::word);
  if (known != answers_.end()) return *known;
  return answers_.emplace_back(Answer{word, find_word(text_, word), {}});
}

bool WordFinder::finds_any(std::span<const std::string> words) {
  return std::ranges::any_of(words,
                             [&](const auto& word) { return answer_for(word).first != kNowhere; });
}

std::string_view WordFinder::lines_with(std::string_view word) {
  Answer& answer = answer_for(word);
  if (!answer.lines.empty()) return answer.lines;
  for (std::size_t at = answer.first; at != kNowhere;) {
    const std::size_t begin = text_.rfind('\n', at) + 1;
    const std::size_t end = std::min(text_.find('\n', at), text_.size() - 1) + 1;
    answer.lines += text_.substr(begin, end - begin);
    at = find_word(text_, word, end);
  }
  return answer.lines;
}

}  // namespace epweave
