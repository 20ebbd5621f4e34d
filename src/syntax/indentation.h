#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

namespace epweave {

// The white space that starts a line, after any form feed.
struct Indent {
  std::size_t begin = 0;
  std::size_t end = 0;
  std::size_t columns = 0;  // With a tab stop every eight.

  [[nodiscard]] std::size_t bytes() const { return end - begin; }
};

Indent measure_indent(std::string_view source, std::size_t line_start);

// CPython's rules for indentation, which the grammar does not enforce. Throws SourceError.
class IndentationChecker {
 public:
  // Takes the next logical line, with its masked code, and returns its depth.
  std::size_t add(Indent indent, std::string_view code);
  void finish(std::size_t end_of_file) const;

 private:
  std::vector<Indent> open_{Indent{}};
  bool expects_block_ = false;
  bool expects_definition_ = false;
};

}  // namespace epweave
