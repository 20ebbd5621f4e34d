#pragma once

#include <deque>
#include <vector>

#include "contract/block.h"
#include "rewrite/class_header.h"
#include "rewrite/split.h"

namespace epweave {

struct ClassChange {
  BlockState state = BlockState::kNew;
  std::vector<Edit> edits;
  const Node* hand_edit = nullptr;  // Generated code that these edits would discard.
};

// One class as it stands, split or not, and the edits that bring it to another state.
class ClassEditor {
 public:
  // Throws Refusal if what an earlier run left cannot be understood.
  ClassEditor(const SourceIndex& index, const Definition& definition);

  // Whether the class shows signs of a rewrite. Parses nothing.
  static bool looks_rewritten(const SourceIndex& index, const Definition& definition);

  [[nodiscard]] bool is_rewritten() const { return header_.exists() || !splits_.empty(); }
  [[nodiscard]] const ClassHeader& header() const { return header_; }
  // The class as its author wrote it: no wrappers, and each original under its public name.
  [[nodiscard]] const ClassInfo& original() const { return original_; }

  // Splits exactly the contract's methods. Throws Refusal.
  [[nodiscard]] ClassChange apply(const BlockContract& block) const;
  // Removes all generated code. `block` only helps to tell a fixer's work from a hand edit.
  [[nodiscard]] ClassChange revert(const BlockContract& block) const;
  // The edits of revert(), with no checks.
  void undo(std::vector<Edit>& edits) const;

 private:
  void find_splits();
  [[nodiscard]] const Split* split_of(std::string_view method) const;
  [[nodiscard]] std::string name_for_original(const FunctionInfo& method) const;
  [[nodiscard]] bool can_collide(std::string_view method, std::string_view name) const;
  [[nodiscard]] Wrapper wrapper_for(const FunctionInfo& method, const MethodContract& contract,
                                    const std::string& original) const;
  [[nodiscard]] const FunctionInfo& method_for(const MethodContract& contract) const;
  void check_names_are_free() const;

  const SourceIndex& index_;
  const ClassInfo& info_;
  ClassHeader header_;
  std::vector<Split> splits_;
  ClassInfo original_;
};

}  // namespace epweave
