#pragma once

#include <functional>
#include <string>
#include <vector>

#include "match/proof/expert_calls.h"
#include "match/rules/rules.h"
#include "match/search/origins.h"

namespace epweave {

// Gives a class as its author wrote it, without any generated code.
using Original = std::function<const ClassInfo&(const Definition&)>;

// The class that is being matched, and the facts about it that rules can ask for.
class Subject {
 public:
  Subject(const Definition& definition, const SourceIndex& index, const RuleSet& rules,
          const Original& original);

  [[nodiscard]] const ClassInfo& info() const { return info_; }
  [[nodiscard]] const ClassContext& context() const { return context_; }
  [[nodiscard]] const Origins& origins() const { return origins_; }
  void set_container(bool is_container) { context_.is_container = is_container; }

  [[nodiscard]] std::string fact(std::string_view name, std::string_view attribute) const;
  [[nodiscard]] bool holds(const std::vector<Condition>& conditions,
                           std::string_view attribute) const;
  // The set refers to this object.
  [[nodiscard]] ExpertSet set_named(const std::string& name, bool stacked) const;
  [[nodiscard]] bool may_have(std::string_view path) const;
  [[nodiscard]] bool is_only_list(std::string_view attribute) const;
  [[nodiscard]] std::vector<const Definition*> classes_named_in(std::string_view masked) const;

 private:
  [[nodiscard]] bool is_setting(std::string_view name, const std::string& set) const;
  [[nodiscard]] std::string constructor_of(std::string_view path) const;
  [[nodiscard]] std::string holders_of(const Definition& definition) const;

  const SourceIndex& index_;
  const RuleSet& rules_;
  const Original& original_;
  const ClassInfo& info_;
  ClassContext context_;
  Origins origins_{context_};
};

}  // namespace epweave
