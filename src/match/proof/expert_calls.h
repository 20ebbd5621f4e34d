#pragma once

#include <string>
#include <vector>

#include "contract/block.h"
#include "match/proof/members.h"

namespace epweave {

// An attribute that some rule takes for experts.
struct Candidate {
  ExpertSet set;
  std::string rule;
  std::optional<RegionKind> kind;  // None if the rule refuses it.
  std::string cause;               // Why the rule refuses or gathers it.

  bool fallback = false;     // It counts only if the class calls no other.
  bool named = false;        // The user says that it holds experts, so it counts in any case.
  bool stands = false;       // The class is already rewritten for it.
  bool constructed = false;  // The file shows it to hold experts.
  bool one_module = false;   // It has them all, though no rule could tell how it is called.
  bool unseen = false;       // It may be such a module, of a class that another file has.
};

struct CandidateUse : ExpertUse {
  const Candidate* candidate = nullptr;
};

// Work for one expert's owner: a call of the expert, or code that computes with its parts.
struct ExpertCall {
  const Node* node = nullptr;  // The expression whose value the owner returns.
  std::vector<const CandidateUse*> uses;
  std::vector<const Node*> operands;  // What is sent, other than members.
  MemberCall spelling;
  std::vector<const Node*> inner_calls = {};  // Of members and other inputs, on the owner.

  [[nodiscard]] const Node& member() const { return *uses.front()->value; }
  // Whether it is `expert(rows)`, all that format 1 can send.
  [[nodiscard]] bool is_plain(const SourceIndex& index) const;
};

struct MethodCalls {
  std::vector<ExpertCall> calls;           // In source order.
  std::vector<const CandidateUse*> reads;  // What is part of no call.
};

// Groups a method's uses of listed experts by the exchange that each needs.
MethodCalls expert_calls_among(const std::vector<const CandidateUse*>& uses, const Flow& flow,
                               const ClassContext& context);

// The innermost loop statement whose body holds the node, within its function, or null.
const Node* enclosing_loop(const Node& node);

}  // namespace epweave
