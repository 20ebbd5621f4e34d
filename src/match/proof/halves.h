#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "match/flow/effects.h"
#include "match/proof/expert_calls.h"

namespace epweave {

// Where one path through an iteration passes from the first half to the second.
struct Cut {
  const ExpertCall* call = nullptr;  // Null on a path that calls no expert.
  const Node* start = nullptr;       // The statement that holds the call, or the path's first.
  bool is_implied = false;           // The path is the missing `else` of `start`.
  std::vector<const Node*> rest;     // The statements from there on.
};

// A loop or comprehension cut at its expert calls. All first halves will run before any second.
struct Halves {
  const Node* whole = nullptr;
  std::vector<Cut> cuts;
  std::vector<const Node*> second;  // What is left of the cuts' statements, in source order.
  bool every_path = false;          // Else there is one cut, which takes the rest of its block.

  [[nodiscard]] std::vector<const Node*> second_of(const Cut& cut) const;
  [[nodiscard]] bool is_result(const Node& node) const;
  // The call's operands belong to the first half, and its result to the second.
  [[nodiscard]] bool in_second(const Node& node) const;
  [[nodiscard]] bool in_first(const Node& node) const {
    return whole->contains(node) && !in_second(node);
  }
  // First-half code that used to run after the call.
  [[nodiscard]] bool is_late(const Node& node) const;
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
