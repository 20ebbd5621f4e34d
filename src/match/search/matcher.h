#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "contract/block.h"
#include "match/proof/expert_calls.h"
#include "match/rules/rules.h"
#include "match/search/subject.h"

namespace epweave {

// Attributes that hold experts, whatever they are called.
struct Hints {
  std::vector<std::string> named;       // Rules see these as `experts`; else they are gathered.
  std::vector<RegionSummary> standing;  // These keep their kind where no rule says otherwise.
};

// Finds the expert regions of one file's classes.
class Matcher {
 public:
  Matcher(const SourceIndex& index, const RuleSet& rules, Original original)
      : index_(index), rules_(rules), original_(std::move(original)) {}

  // Whether the class passes the prefilter. Parses nothing.
  [[nodiscard]] bool may_match(const Definition& definition) const;
  // Throws Refusal if the class looks like a MoE block but cannot even be gathered.
  BlockContract match(const Definition& definition, const Hints& hints = {});

 private:
  void add_finds(const Subject& subject, const Hints& hints, bool fallback,
                 std::vector<Candidate>& candidates);
  void add_standing(const Subject& subject, const Hints& hints, bool gathered,
                    std::vector<Candidate>& candidates);
  void add_named(const Subject& subject, const Hints& hints, std::vector<Candidate>& candidates);
  void add_candidate(Candidate candidate, const Subject& subject,
                     std::vector<Candidate>& candidates);
  void add_companions(const Subject& subject, std::vector<Candidate>& candidates) const;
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
