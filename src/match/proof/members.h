#pragma once

#include <functional>
#include <string>
#include <vector>

#include "match/flow/context.h"

namespace epweave {

// An attribute that holds experts. Its name is dotted if it lies in a submodule, ends in `*` for
// attributes that differ in a number, and is empty when the block is itself the container.
struct ExpertSet {
  std::string name;
  bool stacked = false;   // One module, which is called for any of the experts.
  bool numbered = false;  // That module is called for one expert, with its number.
  bool keyed = false;     // A ModuleDict: iterating gives names.
  bool tensors = false;   // Its members are weights.
  bool stack = false;     // They are the slices of one tensor.
  // Whether an attribute of the stacked module is the same on every rank.
  std::function<bool(std::string_view)> is_setting = {};
  std::function<bool(std::string_view)> is_gate = {};  // By the name of a block's attribute.
};

struct ExpertUse {
  const Node* value = nullptr;  // The set, or one or several members.
  const Node* call = nullptr;   // Set if this use calls it.
  bool is_member = false;
  bool is_direct = false;  // It calls the set or a member itself, and no part or method of one.
  bool may_call = false;   // It calls a variable that is a member on only some paths.

  // What a message quotes.
  [[nodiscard]] const Node& shown() const;
};

struct ExpertUses {
  std::vector<ExpertUse> all;    // But for those to which any rank can give the answer.
  bool needs_stand_ins = false;  // It does more with members than call them directly.
};

// The name of the set that the node would be, or be a numbered member of. Empty if none.
std::string set_named_by(const Node& node, std::string_view receiver);

// Whether the expression is one expert's number, as a loop's variable is, and not a tensor of them.
bool is_one_number(const Node& index, const Flow& flow);

// The argument by which a call in a loop names an expert, or null.
const Node* number_given_to(const Node& call, const Flow& flow);

// The call of activation checkpointing that the node is the function of, or null.
const Node* checkpoint_of(const Node& function);

// Accounts for every mention of the set in a method, through aliases, zip, enumerate and the like.
ExpertUses find_expert_uses(const ExpertSet& set, const Flow& flow, const ClassContext& context);

}  // namespace epweave
