#include "text/align.h"

#include <unordered_map>

namespace epweave {

std::vector<Difference> differences(std::span<const std::string_view> before,
                                    std::span<const std::string_view> after) {
  std::vector<Difference> found;
  const auto add = [&](Span old, Span now) {
    while (!old.empty() && !now.empty() && before[old.begin] == after[now.begin]) {
      ++old.begin;
      ++now.begin;
    }
    while (!old.empty() && !now.empty() && before[old.end - 1] == after[now.end - 1]) {
      --old.end;
      --now.end;
    }
    if (!old.empty() || !now.empty()) found.push_back({old, now});
  };

  struct Occurrences {
    std::size_t before = 0;
    std::size_t after = 0;
    std::size_t position_after = 0;
  };
  std::unordered_map<std::string_view, Occurrences> seen;
  for (const std::string_view item : before) ++seen[item].before;
  for (std::size_t i = 0; i < after.size(); ++i) {
    const auto known = seen.find(after[i]);
    if (known == seen.end()) continue;
    ++known->second.after;
    known->second.position_after = i;
  }
  std::size_t old_done = 0;
  std::size_t new_done = 0;
  for (std::size_t i = 0; i < before.size(); ++i) {
    const Occurrences& item = seen[before[i]];
    if (item.before != 1 || item.after != 1 || item.position_after < new_done) continue;
    add({old_done, i}, {new_done, item.position_after});
    old_done = i + 1;
    new_done = item.position_after + 1;
  }
  add({old_done, before.size()}, {new_done, after.size()});
  return found;
}

}  // namespace epweave
