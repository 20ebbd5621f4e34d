#include "match/rules/rules.h"

#include <re2/re2.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "match/rules/rule_parser.h"
#include "text/strings.h"

namespace epweave {
namespace {

bool has_words(const Rule& rule, WordFinder& finder) {
  const auto is_found = [&](const auto& words) { return finder.finds_any(words); };
  return std::ranges::all_of(rule.with_words, is_found) && is_found(rule.words);
}

std::size_t triple_quotes_in(std::string_view text) {
  std::size_t count = 0;
  for (const std::string_view quotes : {R"(""")", "'''"}) {
    for (auto at = text.find(quotes); at != std::string_view::npos; at = text.find(quotes, at + 3))
      ++count;
  }
  return count;
}

// Up to the next top-level class, or further if that line may be inside a string.
std::string_view first_class_of(std::string_view text) {
  std::size_t end = 0;
  for (std::size_t quotes = 0; end < text.size() && (end == 0 || quotes % 2 == 1);) {
    const std::size_t next = std::min(text.find("\nclass ", end + 1), text.size());
    quotes += triple_quotes_in(text.substr(end, next - end));
    end = next;
  }
  return text.substr(0, end);
}

}  // namespace

struct Pattern::State {
  const std::string* text = nullptr;
  std::once_flag once;
  std::optional<RE2> compiled;
};

// Rules repeat each other's patterns, and all projects have the built-in ones.
Pattern::Pattern(std::string text) {
  static std::mutex mutex;
  static std::map<std::string, State> states;
  const std::scoped_lock lock(mutex);
  const auto [known, is_new] = states.try_emplace(std::move(text));
  state_ = &known->second;
  if (is_new) state_->text = &known->first;
}

const RE2& Pattern::compiled() const {
  std::call_once(state_->once, [this] {
    RE2::Options options(RE2::Quiet);
    options.set_encoding(RE2::Options::EncodingLatin1);  // Source is bytes in any encoding.
    state_->compiled.emplace(*state_->text, options);
  });
  return *state_->compiled;
}

bool Pattern::found_in(std::string_view text) const {
  return RE2::PartialMatch({text.data(), text.size()}, compiled());
}

const std::string& Pattern::text() const { return *state_->text; }

std::string Pattern::error() const { return std::string(compiled().error()); }

bool any_holds(const std::vector<Condition>& conditions, const Facts& facts) {
  return std::ranges::any_of(conditions, [&](const Condition& condition) {
    return std::ranges::all_of(
        condition, [&](const auto& test) { return test.second.found_in(facts(test.first)); });
  });
}

bool Rule::accepts(const Facts& facts) const {
  return (when.empty() || any_holds(when, facts)) && !any_holds(unless, facts);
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
    if (file.path == "holders.toml") holders_ = parse_holders(file);
  }
  std::vector<std::string> prefilters;
  for (Rule& rule : rules_) {
    const std::string prefilter = concat("(?:", rule.prefilter.text(), ')');
    if (std::ranges::find(prefilters, prefilter) == prefilters.end())
      prefilters.push_back(prefilter);
    rule.query = std::ranges::find(rules_, rule.query_text, &Rule::query_text)->query;
    if (!rule.query) rule.query = shallow_query(rule.query_text);
    if (!rule.query) rule.query = compile_query(rule.query_text);
  }
  prefilter_.emplace(join(prefilters, "|"));
}

bool RuleSet::may_match(WordFinder& words) const {
  const auto rule =
      std::ranges::find_if(rules_, [&](const Rule& r) { return has_words(r, words); });
  if (rule == rules_.end()) return false;
  // A few lines settle it for most models.
  if (rule->with_words.empty() && prefilter_->found_in(words.lines_with(rule->words.front())))
    return true;
  // Only the whole text shows a statement of several lines. Words count if one class has them all.
  for (std::string_view rest = words.text(); !rest.empty();) {
    WordFinder part(first_class_of(rest));
    const auto fits = [&](const Rule& r) {
      return has_words(r, part) && r.prefilter.found_in(part.text());
    };
    if (std::ranges::any_of(rules_, fits)) return true;
    rest.remove_prefix(part.text().size());
  }
  return false;
}

bool RuleSet::may_match_class(std::string_view name, std::string_view masked) const {
  WordFinder words(masked);
  std::map<std::string_view, bool> any_rule_fits;  // By word. Spares compiling each rule's pattern.
  const auto fits = [&](const Rule& rule, std::string_view word) {
    const std::string_view statements = words.lines_with(word);
    const auto [known, is_new] = any_rule_fits.try_emplace(word);
    if (is_new) known->second = !statements.empty() && prefilter_->found_in(statements);
    return known->second && rule.prefilter.found_in(statements);
  };
  return std::ranges::any_of(rules_, [&](const Rule& rule) {
    return has_words(rule, words) &&
           std::ranges::any_of(rule.words, [&](const auto& word) { return fits(rule, word); }) &&
           rule.may_accept_class(name);
  });
}

std::vector<RuleMatch> RuleSet::matches(const Tree& tree, Span skipped, bool fallback) const {
  std::map<const Query*, std::vector<QueryMatch>> by_query;
  std::vector<RuleMatch> found;
  for (const Rule& rule : rules_) {
    if (rule.fallback != fallback) continue;
    const auto [known, is_new] = by_query.try_emplace(rule.query.get());
    if (is_new) known->second = rule.query->matches(tree, skipped);
    for (const QueryMatch& match : known->second) found.push_back({&rule, match});
  }
  return found;
}

}  // namespace epweave
