#include "match/rules/rule_parser.h"

#include "contract/error.h"
#include "contract/toml.h"
#include "text/strings.h"

namespace epweave {
namespace {

constexpr int kRuleFormat = 1;

[[noreturn]] void bad_rule(const std::string& path, std::string_view cause) {
  throw Error(codes::kBadRules, concat(path, ": ", cause));
}

toml::table parse_rule_table(const RuleFile& file) {
  toml::table table;
  try {
    table = parse_toml(file.text, codes::kBadRules);
  } catch (const Error& error) {
    bad_rule(concat(file.path, ':', shown_location(error.location()).line), error.what());
  }
  const auto format = table["format"].value_exact<std::int64_t>();
  if (!format || *format < 1) bad_rule(file.path, "the rule needs `format = 1`");
  if (*format > kRuleFormat)
    bad_rule(file.path, concat("format ", *format, " needs a newer epweave"));
  return table;
}

std::string required_text(const toml::node* node, std::string_view key, const std::string& path) {
  if (node == nullptr || !node->is_string() || node->as_string()->get().empty()) {
    bad_rule(path, concat('`', key, "` must be a string that is not empty"));
  }
  return node->as_string()->get();
}

std::vector<std::string> required_words(const toml::node* node, std::string_view key,
                                        const std::string& path) {
  const toml::array* list = node == nullptr ? nullptr : node->as_array();
  if (list == nullptr || list->empty())
    bad_rule(path, concat('`', key, "` must list at least one word"));
  std::vector<std::string> words;
  for (const toml::node& word : *list) words.push_back(required_text(&word, key, path));
  return words;
}

std::vector<Condition> conditions(const toml::table& table, std::string_view key,
                                  const std::string& path) {
  std::vector<Condition> found;
  if (!table.contains(key)) return found;
  if (!table[key].is_array_of_tables())
    bad_rule(path, concat("write `", key, "` as [[", key, "]]"));
  for (const toml::node& entry : *table[key].as_array()) {
    Condition& condition = found.emplace_back();
    for (const auto& [fact, pattern] : *entry.as_table()) {
      condition.emplace_back(fact.str(), Pattern(required_text(&pattern, fact.str(), path)));
    }
  }
  return found;
}

bool has_capture(const Rule& rule, std::string_view name) {
  const std::string capture = concat('@', name);
  for (std::size_t at = rule.query_text.find(capture); at != std::string::npos;
       at = rule.query_text.find(capture, at + 1)) {
    if (!is_word_byte(rule.query_text[at + capture.size()])) return true;
  }
  return false;
}

void check_condition(const Rule& rule, const Condition& condition, const std::string& path) {
  for (const auto& [fact, pattern] : condition) {
    if (!is_one_of(fact, {"attribute", "attributes", "constructor", "definition", "class", "bases",
                          "argument_count", "held_as", "gated", "filled_by", "access"}) &&
        !has_capture(rule, fact)) {
      bad_rule(path, concat('`', fact,
                            "` is neither a capture of the query nor one of attribute, attributes, "
                            "constructor, definition, class, bases, argument_count, held_as, "
                            "gated, filled_by and access"));
    }
    if (!pattern.error().empty()) bad_rule(path, concat('`', fact, "`: ", pattern.error()));
  }
}

}  // namespace

Rule parse_rule(const RuleFile& file) {
  const toml::table table = parse_rule_table(file);
  const auto text = [&](std::string_view key) {
    return required_text(table.get(key), key, file.path);
  };
  for (const auto& [key, value] : table) {
    if (!is_one_of(key.str(), {"format", "kind", "cause", "fallback", "words", "with_words",
                               "prefilter", "query", "when", "unless"})) {
      bad_rule(file.path,
               concat("unknown key `", key.str(),
                      "`; a rule has format, kind, cause, fallback, words, with_words, prefilter, "
                      "query, when and unless"));
    }
  }
  Rule rule;
  rule.name = file.path.substr(file.path.rfind('/') + 1);
  rule.name = rule.name.substr(0, rule.name.rfind('.'));
  const std::string kind = text("kind");
  if (!is_one_of(kind, {"routed", "sorted", "dense", "loop", "inline", "gather", "refuse"})) {
    bad_rule(file.path, "`kind` must be routed, sorted, dense, loop, inline, gather or refuse");
  }
  rule.kind = region_kind_named(kind);
  if (!rule.kind || rule.kind == RegionKind::kGather) rule.cause = text("cause");
  if (table.contains("fallback") && !table["fallback"].is_boolean())
    bad_rule(file.path, "`fallback` must be true or false");
  rule.fallback = table["fallback"].value_or(false);
  rule.words = required_words(table.get("words"), "words", file.path);
  const auto add_words = [&](const toml::node& list) {
    rule.with_words.push_back(required_words(&list, "with_words", file.path));
  };
  if (const toml::node* given = table.get("with_words")) {
    if (given->is_array() && given->is_homogeneous(toml::node_type::array)) {
      for (const toml::node& list : *given->as_array()) add_words(list);
    } else {
      add_words(*given);
    }
  }
  rule.prefilter = Pattern(text("prefilter"));
  rule.query_text = text("query");
  rule.when = conditions(table, "when", file.path);
  rule.unless = conditions(table, "unless", file.path);
  return rule;
}

void check_rule(const Rule& rule, const std::string& path) {
  try {
    compile_query(rule.query_text);
  } catch (const std::invalid_argument& error) {
    bad_rule(path, error.what());
  }
  if (!has_capture(rule, "experts")) bad_rule(path, "the query must capture @experts");
  if (const std::string error = rule.prefilter.error(); !error.empty()) {
    bad_rule(path, concat("`prefilter`: ", error));
  }
  for (const Condition& condition : rule.when) check_condition(rule, condition, path);
  for (const Condition& condition : rule.unless) check_condition(rule, condition, path);
}

Holders parse_holders(const RuleFile& file) {
  const toml::table table = parse_rule_table(file);
  const auto named = [&](std::string_view key) { return conditions(table, key, file.path); };
  return {.list = named("list"),
          .keyed = named("keyed"),
          .tensors = named("tensors"),
          .stack = named("stack"),
          .module = named("module"),
          .gate = named("gate"),
          .setting = named("setting")};
}

Vocabulary parse_vocabulary(const RuleFile& file) {
  const toml::table table = parse_rule_table(file);
  const auto list = [&](std::string_view key) {
    return NameList(required_text(table.get(key), key, file.path));
  };
  return {.namespaces = list("namespaces"),
          .metadata = list("metadata"),
          .scalars = list("scalars"),
          .fresh = list("fresh"),
          .like = list("like"),
          .views = list("views"),
          .containers = list("containers"),
          .mutators = list("mutators"),
          .harmless = list("harmless"),
          .walkers = list("walkers"),
          .exchanges = list("exchanges"),
          .collectives = list("collectives"),
          .labels = list("labels"),
          .modes = list("modes")};
}

}  // namespace epweave
