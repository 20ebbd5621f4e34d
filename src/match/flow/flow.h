#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "syntax/source_index.h"

namespace epweave {

class Aliases;

// One place that gives a local variable a value.
struct Binding {
  enum class Kind : std::uint8_t { kParameter, kAssign, kAugment, kIterate, kOther, kDelete };

  Kind kind = Kind::kOther;
  const Node* target = nullptr;   // The identifier.
  const Node* pattern = nullptr;  // The whole target, which may be a tuple.
  const Node* value = nullptr;    // What is assigned or iterated, if anything.
  const Node* owner = nullptr;    // The assignment, loop, clause, ...
};

struct Reach {
  const Binding* binding = nullptr;
  const Node* around = nullptr;  // The loop, if the value comes from an earlier iteration.
};

struct Reaching {
  std::vector<Reach> bindings;
  bool maybe_unbound = false;
};

// Reaching definitions for one function. Errs towards reporting too many.
class Flow {
 public:
  // Throws Refusal if the function is too large to analyse.
  explicit Flow(const FunctionInfo& function);

  [[nodiscard]] const FunctionInfo& function() const { return function_; }
  [[nodiscard]] const std::deque<Binding>& bindings() const { return bindings_; }
  [[nodiscard]] bool is_local(std::string_view name) const { return by_name_.contains(name); }
  [[nodiscard]] bool is_receiver(const Node& node) const;

  // The identifiers under `root` whose value is read.
  [[nodiscard]] std::vector<const Node*> uses(const Node& root) const;
  // Those of one variable in the whole function, and its nodes of one type outside nested scopes.
  // A method may have many loops, and the proof of each asks.
  [[nodiscard]] const std::vector<const Node*>& uses_of(std::string_view name) const;
  [[nodiscard]] const std::vector<const Node*>& all(std::string_view type) const;
  [[nodiscard]] const Reaching& reaching(const Node& use) const;
  [[nodiscard]] Reaching reaching(std::string_view name, const Node& place) const;

 private:
  friend class Aliases;

  using Bindings = std::vector<const Binding*>;

  void collect(const Node& node);
  void collect_names(const Node& node);
  void bind(Binding binding, const Node& target);
  // Adds what reaches `child` from within its parent. True if nothing earlier can.
  static bool look_in_parent(const Node& child, const Bindings& candidates, Reaching& found);

  const FunctionInfo& function_;
  std::deque<Binding> bindings_;
  std::unordered_map<std::string_view, Bindings> by_name_;  // In source order.
  std::unordered_set<const Node*> pure_targets_;
  mutable std::unordered_map<const Node*, Reaching> cache_;
  mutable std::unordered_map<std::string_view, std::vector<const Node*>> uses_by_name_;
  mutable std::unordered_map<std::string_view, std::vector<const Node*>> by_type_;
  mutable std::shared_ptr<const Aliases> aliases_;  // Solved once, for all its loops.
};

}  // namespace epweave
