#pragma once

#include <optional>
#include <span>

#include "rewrite/editor.h"
#include "rewrite/installs.h"
#include "rewrite/split.h"

namespace epweave {

// A module-level function that is bound to instances as their `forward`. To the matcher it is a
// class with that one method.
class FunctionEditor final : public Editor {
 public:
  // `installs` are all of the file's. Throws Refusal if what an earlier run left is broken.
  FunctionEditor(const SourceIndex& index, const Definition& definition,
                 std::span<const Install> installs);

  static bool looks_rewritten(const SourceIndex& index, const Definition& definition);
  // The function's renamed original if it has one, or else itself.
  static const Definition* original_of(const SourceIndex& index, const Definition& definition);

  [[nodiscard]] const ClassInfo& original() const override { return original_; }
  [[nodiscard]] StandingFacts standing() const override;
  [[nodiscard]] Change apply(const BlockContract& block) const override;
  [[nodiscard]] Change revert(const BlockContract& block) const override;
  void undo(std::vector<Edit>& edits) const override;

 private:
  [[nodiscard]] Wrapper wrapper_for(const BlockContract& block) const;
  [[nodiscard]] std::string description_for(const BlockContract& block) const;
  void check_installable() const;
  void bind_originals(std::vector<Edit>& edits) const;

  const SourceIndex& index_;
  const FunctionInfo& function_;
  std::string original_name_;
  std::optional<Split> split_;
  ClassInfo original_;
  std::vector<Install> installs_;
  std::vector<Install> added_;  // The `_forward_impl` lines of an earlier run.
};

}  // namespace epweave
