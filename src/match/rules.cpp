#include "match/rules.h"

#include <re2/re2.h>

#include <algorithm>

#include "match/rule_parser.h"
#include "text/strings.h"
#include "text/word_search.h"

namespace epweave {

struct Pattern::State {
  std::string text;
  std::once_flag once;
  std::optional<RE2> compiled;
};

Pattern::Pattern(std::string text) : state_(std::make_shared<State>()) {
  state_->text = std::move(text);
}

const RE2& Pattern::compiled() const {
  std::call_once(state_->once, [this] {
    RE2::Options options(RE2::Quiet);
    options.set_encoding(RE2::Options::EncodingLatin1);  // Source is bytes in any encoding.
    state_->compiled.emplace(state_->text, options);
  });
  return *state_->compiled;
}

bool Pattern::found_in(std::string_view text) const {
  return RE2::PartialMatch({text.data(), text.size()}, compiled());
}

std::string Pattern::error() const { return std::string(compiled().error()); }

bool Rule::accepts(const Facts& facts) const {
  const auto holds = [&](const Condition& condition) {
    return std::ranges::all_of(
        condition, [&](const auto& test) { return test.second.found_in(facts(test.first)); });
  };
  return (when.empty() || std::ranges::any_of(when, holds)) && std::ranges::none_of(unless, holds);
}

RuleSet::RuleSet(const std::vector<RuleFile>& extra) {
  for (const RuleFile& file : extra) {
    rules_.push_back(parse_rule(file));
    check_rule(rules_.back(), file.path);
  }
  for (const RuleFile& file : builtin_rule_files()) {
    if (file.path.starts_with("regions/")) rules_.push_back(parse_rule(file));
    if (file.path == "vocabulary.toml") vocabulary_ = parse_vocabulary(file);
  }
  std::vector<std::string> prefilters;
  for (const Rule& rule : rules_) {
    for (const std::string& word : rule.words) {
      if (std::ranges::find(words_, word) == words_.end()) words_.push_back(word);
    }
    prefilters.push_back(concat("(?:", rule.prefilter, ')'));
    query_text_ += concat(rule.query, '\n');
    query_ends_.push_back(query_text_.size());
  }
  prefilter_.emplace(join(prefilters, "|"));
}

bool RuleSet::may_match(std::string_view text) const {
  return contains_any_word(text, words_) && prefilter_->found_in(text);
}

std::vector<RuleMatch> RuleSet::matches(const Tree& tree) const {
  std::call_once(compile_once_, [this] { query_.emplace(query_text_); });
  std::vector<RuleMatch> found;
  for (QueryMatch& match : query_->matches(tree)) {
    const auto end = std::ranges::upper_bound(query_ends_, match.pattern_offset);
    found.push_back({&rules_[end - query_ends_.begin()], std::move(match)});
  }
  std::ranges::stable_sort(found, {}, &RuleMatch::rule);
  return found;
}

}  // namespace epweave
