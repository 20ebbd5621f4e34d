#pragma once

#include <vector>

#include "rewrite/class_header.h"
#include "rewrite/editor.h"
#include "rewrite/split.h"

namespace epweave {

class ClassEditor final : public Editor {
 public:
  // Throws Refusal if what an earlier run left cannot be understood.
  ClassEditor(const SourceIndex& index, const Definition& definition);

  // Whether the class shows signs of a rewrite. Parses nothing.
  static bool looks_rewritten(const SourceIndex& index, const Definition& definition);

  [[nodiscard]] const ClassInfo& original() const override { return original_; }
  [[nodiscard]] StandingFacts standing() const override { return header_.standing(); }
  [[nodiscard]] Change apply(const BlockContract& block) const override;
  [[nodiscard]] Change revert(const BlockContract& block) const override;
  void undo(std::vector<Edit>& edits) const override;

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
