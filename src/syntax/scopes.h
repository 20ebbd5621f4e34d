#pragma once

#include <set>
#include <string_view>

#include "syntax/tree.h"

// Python's rules for which variable a name means.
namespace epweave {

// The variables of one def, lambda or comprehension.
class Scope {
 public:
  explicit Scope(const Node& node);

  [[nodiscard]] bool binds(std::string_view name) const {
    return bound_.contains(name) && !shares(name);
  }
  // Whether it declares the name `global` or `nonlocal`.
  [[nodiscard]] bool shares(std::string_view name) const { return shared_.contains(name); }

 private:
  void bind(const Node& target);
  void collect(const Node& node);

  std::set<std::string_view> bound_;
  std::set<std::string_view> shared_;
};

// The def, lambda or comprehension whose variable the name is. Null if none in its tree has it.
const Node* scope_binding(const Node& name);

// The names under `root` that no scope of its tree binds.
std::set<std::string_view> free_names(const Node& root);

}  // namespace epweave
