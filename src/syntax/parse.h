#pragma once

#include <tree_sitter/api.h>

#include <cstdint>
#include <optional>
#include <string_view>

#include "syntax/parser_memory.h"

namespace epweave {

const TSLanguage* python_grammar();

// tree-sitter's own tree for some text. A thread can have one at a time, and cursors over it must
// end before it does.
class Parse {
 public:
  explicit Parse(std::string_view text);

  // The offset of the first mistake. If there is one, there is no root.
  [[nodiscard]] std::optional<std::uint32_t> mistake() const { return mistake_; }
  [[nodiscard]] TSNode root() const { return root_; }

 private:
  ParserMemory memory_;  // Owns the tree.
  std::optional<std::uint32_t> mistake_;
  TSNode root_{};
};

}  // namespace epweave
