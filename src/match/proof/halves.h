#pragma once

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

  [[nodiscard]] const std::vector<Hazard>& hazards() const { return hazards_; }
  // Expressions, valid before the loop, that must share no memory for the split to be right.
  [[nodiscard]] std::vector<std::string> guarded_reads() const { return roots_of(unsure_reads_); }
  [[nodiscard]] std::vector<std::string> guarded_writes() const { return roots_of(unsure_writes_); }

 private:
  void compare(const std::vector<Access>& writers, const std::vector<Access>& others,
               bool from_second);
  [[nodiscard]] bool on_own_lanes(const Node& write, const Node& other) const;
  [[nodiscard]] bool is_lane(const Node& name) const;
  [[nodiscard]] std::vector<std::string> roots_of(const std::vector<const Access*>& accesses) const;
  [[nodiscard]] bool is_known_before_loop(const Node& use, const Node& value) const;

  const Halves& halves_;
  const Flow& flow_;
  const ClassContext& context_;
  const Aliases& aliases_;
  std::vector<Access> first_;
  std::vector<Access> second_;
  std::vector<Hazard> hazards_;
  std::vector<const Access*> unsure_reads_;
  std::vector<const Access*> unsure_writes_;
};

}  // namespace epweave
