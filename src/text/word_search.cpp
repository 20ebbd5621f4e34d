#include "text/word_search.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "text/lanes.h"
#include "text/strings.h"

namespace epweave {
namespace {

constexpr std::size_t kNowhere = std::string_view::npos;

constexpr std::size_t kBlock = 4 * kLanes;

}  // namespace

WordFinder::WordFinder(std::string_view text)
    : text_(text), folded_(std::make_unique_for_overwrite<char[]>(text.size() + kBlock)) {
  char* const folded = folded_.get();
  std::size_t at = 0;
  for (; at + kLanes <= text.size(); at += kLanes) {
    const Lanes lanes = lanes_at(text.data() + at) | kCaseBit;
    std::memcpy(folded + at, &lanes, kLanes);
  }
  for (; at < text.size(); ++at)
    folded[at] = static_cast<char>(static_cast<unsigned char>(text[at]) | kCaseBit);
  std::fill_n(folded + at, kBlock, '\0');
}

std::size_t WordFinder::find(std::string_view word, std::size_t at) const {
  const std::size_t middle = word.size() / 2;
  const std::size_t last = word.size() - 1;
  const auto folded = [&](std::size_t i) {
    return (Lanes{} + static_cast<unsigned char>(word[i])) | kCaseBit;
  };
  const std::array<Lanes, 3> wanted{folded(0), folded(middle), folded(last)};
  const auto hits = [&, bytes = folded_.get()](std::size_t offset) {
    const char* const here = bytes + offset;
    return (lanes_at(here) == wanted[0]) & (lanes_at(here + middle) == wanted[1]) &
           (lanes_at(here + last) == wanted[2]);
  };
  const auto alike = [](char a, char b) { return to_lower(a) == to_lower(b); };
  while (at + last < text_.size()) {
    if (!any_lane(hits(at) | hits(at + kLanes) | hits(at + (2 * kLanes)) |
                  hits(at + (3 * kLanes)))) {
      at += kBlock;
      continue;
    }
    while (!any_lane(hits(at))) at += kLanes;
    at += first_lane(hits(at));
    if (std::ranges::equal(text_.substr(at, word.size()), word, alike)) return at;
    ++at;
  }
  return kNowhere;
}

WordFinder::Answer& WordFinder::answer_for(std::string_view word) {
  const auto known = std::ranges::find(answers_, word, &Answer::word);
  if (known != answers_.end()) return *known;
  // Words that start alike share the search up to the first place where any could be.
  constexpr std::size_t kStem = 4;
  const std::size_t from = word.size() > kStem ? answer_for(word.substr(0, kStem)).first : 0;
  return answers_.emplace_back(Answer{word, from == kNowhere ? from : find(word, from), {}});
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
    at = find(word, end);
  }
  return answer.lines;
}

}  // namespace epweave
