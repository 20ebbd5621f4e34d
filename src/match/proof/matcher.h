#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "contract/block.h"
#include "match/proof/members.h"
#include "match/rules/rules.h"

namespace epweave {

// An attribute that some rule takes for experts.
struct Candidate {
  ExpertSet set;
  std::string rule;
  std::optional<RegionKind> kind;  // None if the rule refuses it.
  std::string refusal;

  bool constructed = false;  // The file shows it to be a module of experts.
};

// Attributes that hold experts, whatever they are called.
struct Hints {
  std::vector<std::string> named;       // Rules see these under the name `experts`.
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
  // Throws Refusal if the class looks like a MoE block but is not proved safe.
  BlockContract match(const Definition& definition, const Hints& hints = {});

 private:
  [[nodiscard]] ClassContext context_of(const Definition& definition) const;
  std::vector<Candidate> candidates_of(const ClassInfo& info, const ClassContext& context,
                                       const Hints& hints);
  void add_candidate(Candidate candidate, const ClassInfo& info, const ClassContext& context,
                     std::vector<Candidate>& candidates);
  [[nodiscard]] std::vector<const Definition*> classes_named_in(std::string_view masked) const;
  [[nodiscard]] std::string fact(std::string_view name, std::string_view attribute,
                                 const ClassInfo& info, const ClassContext& context) const;
  bool is_block(const Definition& definition);

  const SourceIndex& index_;
  const RuleSet& rules_;
  Original original_;
  std::map<const Definition*, bool> is_block_;
  int nesting_ = 0;
};

}  // namespace epweave
