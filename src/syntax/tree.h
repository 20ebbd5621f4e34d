#pragma once

#include <deque>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "text/span.h"

struct TSTree;
struct TSQuery;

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
  std::vector<const Node*> children;

  [[nodiscard]] bool is(std::string_view wanted) const { return type == wanted; }
  [[nodiscard]] bool is(std::initializer_list<std::string_view> wanted) const;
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

// The parse of one stretch of a file. Spans are offsets in the whole file.
class Tree {
 public:
  // Parses `masked[span]`. Throws SourceError if the grammar finds a mistake.
  Tree(std::string_view source, std::string_view masked, Span span);

  [[nodiscard]] const Node& root() const { return nodes_.front(); }

 private:
  friend class Query;
  struct Deleter {
    void operator()(TSTree* tree) const;
  };

  void copy_nodes(std::string_view source);
  [[nodiscard]] const Node* node_at(Span span, std::string_view type) const;

  std::unique_ptr<TSTree, Deleter> tree_;
  std::deque<Node> nodes_;
  std::size_t base_;
};

struct QueryMatch {
  std::size_t pattern_offset = 0;  // Where the pattern starts in the query's text.
  std::vector<std::pair<std::string_view, const Node*>> captures;

  [[nodiscard]] const Node* find(std::string_view capture) const;
};

// A compiled tree-sitter query. Safe to share between threads.
class Query {
 public:
  // Throws std::invalid_argument, quoting the place, if the text is no valid query.
  explicit Query(std::string_view text);

  // All but those that lie wholly within `skipped`.
  [[nodiscard]] std::vector<QueryMatch> matches(const Tree& tree, Span skipped) const;

 private:
  struct Deleter {
    void operator()(TSQuery* query) const;
  };

  std::unique_ptr<TSQuery, Deleter> query_;
};

}  // namespace epweave
