#pragma once

#include <string>
#include <vector>

#include "match/flow/context.h"

namespace epweave {

// An attribute that holds experts. Its name is empty when the block is itself the container.
struct ExpertSet {
  std::string name;
  bool stacked = false;
  bool keyed = false;  // A ModuleDict: iterating gives names.
};

struct ExpertUses {
  std::vector<const Node*> calls;      // Of the stacked module, or of one member.
  const Node* non_call_use = nullptr;  // The first use that needs experts which may be remote.
};

// Accounts for every mention of the set in a method, through aliases, zip, enumerate and the like.
ExpertUses find_expert_uses(const ExpertSet& set, const Flow& flow, const ClassContext& context);

}  // namespace epweave
