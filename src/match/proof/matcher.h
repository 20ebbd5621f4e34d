#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "contract/block.h"
#include "match/proof/expert_calls.h"
#include "match/proof/origins.h"
#include "match/rules/rules.h"

namespace epweave {

// Attributes that hold experts, whatever they are called.
struct Hints {
  std::vector<std::string> named;       // Rules see these as `experts`; else they are gathered.
  std::vector<RegionSummary> standing;  // These keep their kind where no rule says otherwise.
};

// Finds the expert regions of one file's classes.
class Matcher {
 public:
  // `original` gives a class as its author wrote it, without any generated code.
  using Original = std::function<const ClassInfo&(const Definition&)>;

  Matcher(const SourceIndex& index, const RuleSet& rules, Original original)
      : index_(index), rules_(rules), original_(std::move(original)) {}

  // Whether the class passes the prefilter. Parses nothing.
  [[nodiscard]] bool may_match(const Definition& definition) const;
  // Throws Refusal if the class looks like a MoE block but cannot even be gathered.
  BlockContract match(const Definition& definition, const Hints& hints = {});

 private:
  [[nodiscard]] ClassContext context_of(const Definition& definition) const;
  // The class that is being matched.
  struct Subject {
    const ClassInfo& info;
    const ClassContext& context;
    Origins origins{context};
  };

  void add_finds(const Subject& subject, const Hints& hints, bool fallback,
                 std::vector<Candidate>& candidates);
  void add_standing(const Subject& subject, const Hints& hints, bool gathered,
                    std::vector<Candidate>& candidates);
  void add_named(const Subject& subject, const Hints& hints, std::vector<Candidate>& candidates);
  [[nodiscard]] bool may_have(std::string_view path, const Subject& subject) const;
  [[nodiscard]] bool is_only_list(std::string_view attribute, const Subject& subject) const;
  void add_candidate(Candidate candidate, const Subject& subject,
                     std::vector<Candidate>& candidates);
  void add_companions(const Subject& subject, std::vector<Candidate>& candidates) const;
  [[nodiscard]] ExpertSet set_named(const std::string& name, bool stacked,
                                    const Subject& subject) const;
  [[nodiscard]] bool is_setting(std::string_view name, const std::string& set,
                                const Subject& subject) const;
  [[nodiscard]] bool holds(const std::vector<Condition>& conditions, std::string_view attribute,
                           const Subject& subject) const;
  [[nodiscard]] std::string constructor_of(std::string_view path, const Subject& subject) const;
  [[nodiscard]] std::string holders_of(const Definition& definition) const;
  [[nodiscard]] std::vector<const Definition*> classes_named_in(std::string_view masked) const;
  [[nodiscard]] std::string fact(std::string_view name, std::string_view attribute,
                                 const Subject& subject) const;
  [[nodiscard]] bool names_factory(const Definition& definition) const;
  bool is_block(const Definition& definition);

  const SourceIndex& index_;
  const RuleSet& rules_;
  Original original_;
  std::map<const Definition*, bool> is_block_;
  std::set<std::pair<const Definition*, std::string>> settled_;  // Attributes that a rule took.
  mutable std::optional<std::vector<std::string>> factories_;    // As `name(`.
  int nesting_ = 0;
};

}  // namespace epweave
