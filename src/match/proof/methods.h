#pragma once

#include <deque>
#include <optional>
#include <set>
#include <unordered_map>
#include <vector>

#include "match/proof/expert_calls.h"

namespace epweave {

struct MethodFacts {
  const FunctionInfo* function = nullptr;
  bool inherited = false;
  std::optional<Flow> flow;
  std::vector<CandidateUse> uses;
  std::set<const Candidate*> need_stand_ins;
  std::vector<const Node*> method_mentions;
  // Worked out when first asked for, since each method of a chain asks about all that follow.
  mutable std::vector<const MethodFacts*> callees;
  mutable std::optional<bool> is_entry;

  // One that calls only their methods, as `reset_parameters` does, is no part of a forward pass.
  [[nodiscard]] bool calls() const;
  [[nodiscard]] bool is_forward() const;
};

// A class's methods, inherited ones too: how each uses the candidates, and which it calls.
class Methods {
 public:
  // Throws Refusal if there are too many.
  Methods(const ClassInfo& info, const std::vector<Candidate>& candidates,
          const ClassContext& context);

  auto begin() { return methods_.begin(); }
  auto end() { return methods_.end(); }
  [[nodiscard]] auto begin() const { return methods_.begin(); }
  [[nodiscard]] auto end() const { return methods_.end(); }

  // Null for a method that is not surveyed.
  [[nodiscard]] const MethodFacts* mentioned(const Node& mention) const;
  // `start` and the methods that it can call.
  [[nodiscard]] const std::vector<const MethodFacts*>& callees(const MethodFacts& start) const;

 private:
  void survey(const FunctionInfo& function, const std::vector<Candidate>& candidates,
              bool inherited);

  const ClassContext& context_;
  std::deque<MethodFacts> methods_;
  std::unordered_map<const FunctionInfo*, const MethodFacts*> by_function_;
};

}  // namespace epweave
