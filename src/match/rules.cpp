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

const std::string& Pattern::text() const { return state_->text; }

std::string Pattern::error() const { return std::string(compiled().error()); }

bool Rule::accepts(const Facts& facts) const {
  const auto holds = [&](const Condition& condition) {
    return std::ranges::all_of(
        condition, [&](const auto& test) { return test.second.found_in(facts(test.first)); });
  };
  return (when.empty() || std::ranges::any_of(when, holds)) && std::ranges::none_of(unless, holds);
}

bool Rule::may_accept_class(std::string_view name) const {
  const auto on_class = [](const auto& test) { return test.first == "class"; };
  const auto may_hold = [&](const Condition& condition) {
    return std::ranges::all_of(
        condition, [&](const auto& test) { return !on_class(test) || test.second.found_in(name); });
  };
  const auto holds = [&](const Condition& condition) {
    return std::ranges::all_of(condition, on_class) && may_hold(condition);
  };
  return (when.empty() || std::ranges::any_of(when, may_hold)) &&
         std::ranges::none_of(unless, holds);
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
    const std::string prefilter = concat("(?:", rule.prefilter.text(), ')');
    if (std::ranges::find(prefilters, prefilter) == prefilters.end())
      prefilters.push_back(prefilter);
    const auto twin = std::ranges::find(rules_, rule.query, &Rule::query);
    if (&*twin != &rule) {
      query_spans_.push_back(query_spans_[twin - rules_.begin()]);
      continue;
    }
    query_spans_.push_back({query_text_.size(), query_text_.size() + rule.query.size()});
    query_text_ += concat(rule.query, '\n');
  }
  prefilter_.emplace(join(prefilters, "|"));
}

bool RuleSet::may_match(std::string_view text) const {
  return contains_any_word(text, words_) && prefilter_->found_in(text);
}

bool RuleSet::may_match_class(std::string_view name, std::string_view text) const {
  return may_match(text) && std::ranges::any_of(rules_, [&](const Rule& rule) {
           return rule.prefilter.found_in(text) && rule.may_accept_class(name);
         });
}

std::vector<RuleMatch> RuleSet::matches(const Tree& tree, Span skipped) const {
  std::call_once(compile_once_, [this] { query_.emplace(query_text_); });
  const std::vector<QueryMatch> all = query_->matches(tree, skipped);
  std::vector<RuleMatch> found;
  for (std::size_t i = 0; i < rules_.size(); ++i) {
    for (const QueryMatch& match : all) {
      if (query_spans_[i].contains({match.pattern_offset, match.pattern_offset + 1}))
        found.push_back({&rules_[i], match});
    }
  }
  return found;
}

}  // namespace epweave
