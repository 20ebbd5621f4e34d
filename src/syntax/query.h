#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "syntax/tree.h"

namespace epweave {

struct QueryMatch {
  std::vector<std::pair<std::string_view, const Node*>> captures;

  [[nodiscard]] const Node* find(std::string_view capture) const;
};

// A tree-sitter query. Safe to share between threads.
class Query {
 public:
  Query() = default;
  Query(const Query&) = delete;
  Query& operator=(const Query&) = delete;
  virtual ~Query() = default;

  // All but those that lie wholly within `skipped`.
  [[nodiscard]] virtual std::vector<QueryMatch> matches(const Tree& tree, Span skipped) const = 0;
};

// Throws std::invalid_argument, quoting the place, if the text is no valid query.
std::unique_ptr<Query> compile_query(std::string_view text);

// A valid query for one node and its fields, `(call function: (attribute) @a) @b`, needs no
// compiling, which costs more than the rest of a run on one file. Null for any other query.
std::unique_ptr<Query> shallow_query(std::string_view text);

}  // namespace epweave
