#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/edit.h"

namespace epweave {

// The text of one code cell, and how the notebook's JSON spells it.
class CodeCell {
 public:
  // `strings` are the JSON strings of its `source`, without their quotes.
  CodeCell(std::string_view notebook, const std::vector<Span>& strings);

  [[nodiscard]] const std::string& text() const { return text_; }
  [[nodiscard]] std::size_t in_notebook(std::size_t offset) const { return origins_[offset]; }
  // The same edit of the notebook, spelled as the rest of the cell is.
  [[nodiscard]] Edit in_notebook(const Edit& edit) const;

 private:
  std::string_view notebook_;
  std::string text_;
  std::vector<std::uint32_t> origins_;  // For each byte of the text, and for its end.
};

// Throws Error.
std::vector<CodeCell> code_cells_of(std::string_view notebook);

}  // namespace epweave
