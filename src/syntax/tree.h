#pragma once

#include <deque>
#include <initializer_list>
#include <memory_resource>
#include <string>
#include <string_view>
#include <vector>

#include "syntax/parser_input.h"
#include "text/span.h"
#include "text/strings.h"

namespace epweave {

// A named node of the grammar. Copied out of tree-sitter, whose parent and child look-ups are
// linear, because analysis walks up and down constantly.
struct Node {
  std::string_view type;
  std::string_view field;  // Its role in its parent, if the grammar names one.
  Span span;
  std::string_view text;  // From the real source, not the masked copy.
  std::string shape;      // Its own tokens, with `$` for each child: "$+=$".
  const Node* parent = nullptr;
  std::pmr::vector<const Node*> children;

  explicit Node(std::pmr::memory_resource& memory) : children(&memory) {}

  [[nodiscard]] bool is(std::string_view wanted) const { return type == wanted; }
  [[nodiscard]] bool is(std::initializer_list<std::string_view> wanted) const {
    return is_one_of(type, wanted);
  }
  [[nodiscard]] const Node* find(std::string_view field_name) const;
  // For a field that the grammar requires.
  [[nodiscard]] const Node& get(std::string_view field_name) const;
  [[nodiscard]] bool contains(const Node& other) const { return span.contains(other.span); }
};

// Calls `visit` on `root` and its descendants in source order. Returning false skips the children.
template <typename Visit>
void walk(const Node& root, const Visit& visit) {
  if (!visit(root)) return;
  for (const Node* child : root.children) walk(*child, visit);
}

// The first node at or under `root` that satisfies `wanted`, or null.
template <typename Predicate>
const Node* find_node(const Node& root, const Predicate& wanted) {
  const Node* found = nullptr;
  walk(root, [&](const Node& node) {
    if (found == nullptr && wanted(node)) found = &node;
    return found == nullptr;
  });
  return found;
}

class Parse;

// The parse of some lines of a file. Spans are offsets in the whole file.
class Tree {
 public:
  // Throws SourceError if the grammar finds a mistake.
  Tree(std::string_view source, ParserInput input);

  [[nodiscard]] const Node& root() const { return nodes_.front(); }
  [[nodiscard]] const ParserInput& input() const { return input_; }

 private:
  void copy_nodes(std::string_view source, const Parse& parse);

  ParserInput input_;
  std::pmr::monotonic_buffer_resource memory_;
  std::pmr::deque<Node> nodes_{&memory_};
};

}  // namespace epweave
