#pragma once

#include <vector>

#include "contract/block.h"
#include "syntax/source_index.h"
#include "text/edit.h"

namespace epweave {

struct Change {
  BlockState state = BlockState::kNew;
  std::vector<Edit> edits;
  const Node* hand_edit = nullptr;  // Generated code that these edits would discard.

  // For a block that is to be split, once its edits are known.
  void settle(bool was_rewritten) {
    if (was_rewritten) state = edits.empty() ? BlockState::kCurrent : BlockState::kStale;
    if (hand_edit != nullptr) state = BlockState::kEdited;
  }
};

// One block as it stands, split or not, and the edits that bring it to another state.
class Editor {
 public:
  Editor() = default;
  Editor(const Editor&) = delete;
  Editor& operator=(const Editor&) = delete;
  virtual ~Editor() = default;

  // The block as its author wrote it: no wrappers, and each original under its public name.
  [[nodiscard]] virtual const ClassInfo& original() const = 0;
  [[nodiscard]] virtual StandingFacts standing() const = 0;
  // Splits exactly the contract's methods, of which there is at least one. Throws Refusal.
  [[nodiscard]] virtual Change apply(const BlockContract& block) const = 0;
  // Removes all generated code. `block` only helps to tell a fixer's work from a hand edit.
  [[nodiscard]] virtual Change revert(const BlockContract& block) const = 0;
  // The edits of revert(), with no checks.
  virtual void undo(std::vector<Edit>& edits) const = 0;
};

}  // namespace epweave
