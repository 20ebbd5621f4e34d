#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "match/flow/effects.h"

namespace epweave {

// A loop or comprehension cut at its expert call. All first halves will run before any second.
struct Halves {
  const Node* whole = nullptr;
  const Node* call = nullptr;
  std::vector<const Node*> second;  // In source order; the first one holds the call.

  // The call's operands belong to the first half, and its result to the second.
  [[nodiscard]] bool in_second(const Node& node) const;
  [[nodiscard]] bool in_first(const Node& node) const {
    return whole->contains(node) && !in_second(node);
  }
  // First-half code that used to run after the call.
  [[nodiscard]] bool is_late(const Node& node) const {
    return is_statement_loop() && node.span.begin >= second.front()->span.end && in_first(node);
  }
  [[nodiscard]] bool is_statement_loop() const { return whole->type.ends_with("_statement"); }
};

// A change in one half that the other half can see.
struct Hazard {
  const Node* write = nullptr;
  const Node* other = nullptr;
  bool from_second = false;
  bool counter = false;  // Only a running offset is changed, which a snapshot makes safe.
};

// Compares the memory that the two halves touch.
class MemoryCheck {
 public:
  MemoryCheck(const Halves& halves, const Flow& flow, const ClassContext& context,
              const Aliases& aliases);

  // Each write that has hazards is there, with some of what it meets.
  [[nodiscard]] const std::vector<Hazard>& hazards() const { return hazards_; }
  // Expressions, valid before the loop, that must share no memory for the split to be right.
  [[nodiscard]] std::vector<std::string> guarded_reads() const {
    return {unsure_reads_.begin(), unsure_reads_.end()};
  }
  [[nodiscard]] std::vector<std::string> guarded_writes() const {
    return {unsure_writes_.begin(), unsure_writes_.end()};
  }

 private:
  using Roots = std::set<std::string>;
  using RootsByValue = std::map<const Node*, Roots>;

  // What `write` meets: up to the first hazard that no snapshot removes.
  std::vector<Hazard> hazards_of(const Access& write, const std::vector<const Access*>& others,
                                 bool from_second);
  void compare(const std::vector<Access>& writers, const std::vector<Access>& others,
               bool from_second);
  [[nodiscard]] bool on_own_lanes(const Node& write, const Node& other) const;
  [[nodiscard]] bool is_lane(const Node& name) const;
  // The expressions, valid before the loop, from which an access can have its objects.
  const Roots& roots_of(const Access& access);
  const Roots& roots_of(const Node& expression, const Objects& objects);
  [[nodiscard]] bool is_known_before_loop(const Node& use, const Node& value) const;

  const Halves& halves_;
  const Flow& flow_;
  const ClassContext& context_;
  const Aliases& aliases_;
  std::vector<Access> first_;
  std::vector<Access> second_;
  std::vector<Hazard> hazards_;
  Roots unsure_reads_;
  Roots unsure_writes_;
  std::map<const Access*, Roots> roots_;
  std::map<Objects, RootsByValue> roots_by_objects_;
};

}  // namespace epweave
