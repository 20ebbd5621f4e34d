#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "contract/region.h"
#include "contract/rule_file.h"
#include "match/rules/vocabulary.h"
#include "syntax/query.h"
#include "text/word_search.h"

namespace re2 {
class RE2;
}

namespace epweave {

// Gives the text that a rule's condition tests: "attribute", "class", a capture's name, ...
using Facts = std::function<std::string(std::string_view)>;

// An RE2 pattern that is compiled on first use, since most runs need only a few.
class Pattern {
 public:
  explicit Pattern(std::string text);
  [[nodiscard]] bool found_in(std::string_view text) const;
  [[nodiscard]] const std::string& text() const;
  [[nodiscard]] std::string error() const;  // Empty if the pattern is valid.

 private:
  struct State;
  [[nodiscard]] const re2::RE2& compiled() const;
  State* state_ = nullptr;
};

// Holds when every pattern is found in its fact.
using Condition = std::vector<std::pair<std::string, Pattern>>;

bool any_holds(const std::vector<Condition>& conditions, const Facts& facts);

// How an attribute holds what it holds. rules/holders.toml explains each.
struct Holders {
  std::vector<Condition> list;
  std::vector<Condition> keyed;
  std::vector<Condition> tensors;
  std::vector<Condition> stack;
  std::vector<Condition> module;
  std::vector<Condition> gate;
  std::vector<Condition> setting;
};

// One file of rules/regions. docs/rules.md describes the keys.
struct Rule {
  std::string name;
  std::optional<RegionKind> kind;  // None for a rule that refuses.
  std::string cause;               // Why it refuses or gathers.
  bool fallback = false;           // Its finds count only if the class calls no other rule's.
  std::vector<std::string> words;
  std::vector<std::vector<std::string>> with_words;  // One of each list must be there too.
  Pattern prefilter{""};
  std::string query_text;
  std::shared_ptr<const Query> query;  // Rules with the same text share it.
  std::vector<Condition> when;
  std::vector<Condition> unless;

  [[nodiscard]] bool accepts(const Facts& facts) const;
  // Judges only what the name can show.
  [[nodiscard]] bool may_accept_class(std::string_view name) const;
};

struct RuleMatch {
  const Rule* rule = nullptr;
  QueryMatch captures;
};

// Safe to share between threads.
class RuleSet {
 public:
  // `extra` rules come before the built-in ones. Throws Error.
  explicit RuleSet(const std::vector<RuleFile>& extra);

  // Whether a file or class could match some rule. False for nearly all, and far faster than
  // lexing.
  [[nodiscard]] bool may_match(WordFinder& words) const;
  [[nodiscard]] bool may_match_class(std::string_view name, std::string_view masked) const;
  // Outside `skipped`. In the order of the rules, then of the source.
  [[nodiscard]] std::vector<RuleMatch> matches(const Tree& tree, Span skipped, bool fallback) const;
  [[nodiscard]] const Vocabulary& vocabulary() const { return vocabulary_; }
  [[nodiscard]] const Holders& holders() const { return holders_; }

 private:
  std::vector<Rule> rules_;
  Vocabulary vocabulary_;
  Holders holders_;
  std::optional<Pattern> prefilter_;  // All rules' in one.
};

}  // namespace epweave
