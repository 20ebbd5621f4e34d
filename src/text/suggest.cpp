#include "text/suggest.h"

#include <algorithm>
#include <cctype>
#include <numeric>

#include "text/strings.h"

namespace epweave {
namespace {

// Case and separators are the commonest slips, and cost nothing.
std::string letters_of(std::string_view word) {
  std::string letters;
  for (const char byte : word) {
    if (byte == '-' || byte == '_') continue;
    letters += static_cast<char>(std::tolower(static_cast<unsigned char>(byte)));
  }
  return letters;
}

// Insertions, deletions, replacements and swaps of neighbours.
std::size_t typing_distance(std::string_view typed, std::string_view meant) {
  std::vector<std::size_t> row(meant.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  std::vector<std::size_t> above = row;
  std::vector<std::size_t> two_above = row;
  for (std::size_t i = 1; i <= typed.size(); ++i) {
    two_above.swap(above);
    above.swap(row);
    row[0] = i;
    for (std::size_t j = 1; j <= meant.size(); ++j) {
      const std::size_t replaced = above[j - 1] + (typed[i - 1] == meant[j - 1] ? 0 : 1);
      row[j] = std::min({above[j] + 1, row[j - 1] + 1, replaced});
      if (i > 1 && j > 1 && typed[i - 1] == meant[j - 2] && typed[i - 2] == meant[j - 1]) {
        row[j] = std::min(row[j], two_above[j - 2] + 1);
      }
    }
  }
  return row.back();
}

}  // namespace

bool is_slip_for(std::string_view word, std::string_view meant) {
  return typing_distance(letters_of(word), letters_of(meant)) <= 1;
}

std::string suggestion(std::string_view word, const std::vector<std::string>& choices) {
  const std::string typed = letters_of(word);
  const std::string* best = nullptr;
  std::size_t best_distance = std::string::npos;
  for (const std::string& choice : choices) {
    const std::string meant = letters_of(choice);
    const std::size_t distance = typing_distance(typed, meant);
    const bool one_holds_the_other =
        std::min(typed.size(), meant.size()) > 3 &&
        (typed.find(meant) != std::string::npos || meant.find(typed) != std::string::npos);
    if ((distance <= (meant.size() + 1) / 3 || one_holds_the_other) && distance < best_distance) {
      best = &choice;
      best_distance = distance;
    }
  }
  if (best != nullptr) return concat("did you mean `", *best, "`?");
  return concat("expected one of `", join(choices, "`, `"), '`');
}

}  // namespace epweave
