#pragma once

#include <cstddef>
#include <string_view>

namespace epweave {

// A half-open range of bytes in one source file.
struct Span {
  std::size_t begin = 0;
  std::size_t end = 0;

  [[nodiscard]] std::size_t size() const { return end - begin; }
  [[nodiscard]] bool empty() const { return begin == end; }
  [[nodiscard]] bool contains(Span other) const { return begin <= other.begin && other.end <= end; }
  [[nodiscard]] std::string_view of(std::string_view text) const {
    return text.substr(begin, size());
  }
  bool operator==(const Span&) const = default;
};

}  // namespace epweave
