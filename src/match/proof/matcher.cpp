#include "match/proof/matcher.h"

#include <algorithm>
#include <set>

#include "contract/error.h"
#include "match/proof/block_prover.h"
#include "syntax/nodes.h"
#include "text/strings.h"

namespace epweave {
namespace {

// How many classes deep the experts' own class is searched for a block.
constexpr int kDeepestBlock = 8;

const FunctionInfo* method_holding(const ClassInfo& info, const Node& node) {
  const auto found = std::ranges::find_if(
      info.methods, [&](const FunctionInfo& method) { return method.body().contains(node); });
  return found == info.methods.end() ? nullptr : &*found;
}

bool may_assign_attribute(std::string_view masked_line) {
  int depth = 0;
  bool after_dot = false;
  for (const char byte : masked_line) {
    if (byte == '(' || byte == '[' || byte == '{') ++depth;
    if (byte == ')' || byte == ']' || byte == '}') --depth;
    if (byte == '=' && depth == 0 && after_dot) return true;
    after_dot = after_dot || byte == '.';
  }
  return false;
}

// All that a rule can learn of a base class: its own bases, and the attributes that it assigns.
std::string inherited_text(const SourceIndex& index, const Definition& base) {
  std::string text;
  for (std::size_t i = base.header_line; i < base.end_line; ++i) {
    const std::string_view line = index.lines()[i].whole.of(index.masked());
    if (i == base.header_line || may_assign_attribute(line)) text += line;
  }
  return text;
}

}  // namespace

bool Matcher::may_match(const Definition& definition) const {
  return std::ranges::any_of(index_.lineage(definition), [&](const Definition* ancestor) {
    if (!rules_.may_match_class(definition.name, ancestor->span.of(index_.masked()))) return false;
    return ancestor == &definition ||
           rules_.may_match_class(definition.name, inherited_text(index_, *ancestor));
  });
}

BlockContract Matcher::match(const Definition& definition, const Hints& hints) {
  const ClassInfo& info = original_(definition);
  ClassContext context = context_of(definition);
  const std::vector<Candidate> candidates = candidates_of(info, context, hints);
  context.is_container = std::ranges::any_of(
      candidates, [](const Candidate& candidate) { return candidate.set.name.empty(); });
  return prove_block(info, candidates, context);
}

bool Matcher::is_block(const Definition& definition) {
  const auto [known, is_new] = is_block_.emplace(&definition, false);
  if (!is_new || nesting_ == kDeepestBlock || !may_match(definition)) return known->second;
  ++nesting_;
  try {
    known->second = !match(definition).methods.empty();
  } catch (const Refusal&) {
    known->second = true;  // Its own refusal says why.
  }
  --nesting_;
  return known->second;
}

ClassContext Matcher::context_of(const Definition& definition) const {
  ClassContext context{index_, rules_.vocabulary(), {}, {}};
  for (const Definition* ancestor : index_.lineage(definition)) {
    const ClassInfo& info = original_(*ancestor);
    for (const FunctionInfo& method : info.methods) {
      context.methods.emplace(method.name, info.method(method.name));
    }
    for (const AttributeAssignment& assignment : info.attributes) {
      context.attributes[assignment.name].push_back(assignment.value);
    }
  }
  return context;
}

std::vector<const Definition*> Matcher::classes_named_in(std::string_view masked) const {
  std::vector<const Definition*> found;
  for (const Span word : words_in(masked, {0, masked.size()})) {
    const Definition* named = index_.class_named(word.of(masked));
    if (named != nullptr && std::ranges::find(found, named) == found.end()) found.push_back(named);
  }
  return found;
}

std::string Matcher::fact(std::string_view name, std::string_view attribute, const ClassInfo& info,
                          const ClassContext& context) const {
  std::string text;
  const auto add = [&](Span span) { text += concat(span.of(index_.masked()), '\n'); };
  if (name == "attribute") return std::string(attribute);
  if (name == "class") return std::string(info.definition->name);
  if (name == "attributes") {
    for (const auto& [assigned, values] : context.attributes) text += concat(assigned, '\n');
  } else if (name == "bases") {
    for (const Definition* ancestor : index_.lineage(*info.definition)) {
      for (const Node* base : original_(*ancestor).bases) add(base->span);
    }
  } else if (name == "constructor" && context.attributes.contains(attribute)) {
    for (const Node* value : context.attributes.at(attribute)) add(value->span);
  } else if (name == "definition") {
    for (const Definition* named :
         classes_named_in(fact("constructor", attribute, info, context))) {
      for (const Definition* ancestor : index_.lineage(*named)) add(ancestor->span);
    }
  }
  return text;
}

std::vector<Candidate> Matcher::candidates_of(const ClassInfo& info, const ClassContext& context,
                                              const Hints& hints) {
  std::vector<Candidate> candidates;
  std::set<std::string_view> settled;
  const FunctionInfo* constructor = info.method("__init__");
  for (const RuleMatch& match :
       rules_.matches(*info.tree, constructor != nullptr ? constructor->node->span : Span{})) {
    const Node* mention = match.captures.find("experts");
    if (mention == nullptr) continue;
    const FunctionInfo* method = method_holding(info, *mention);
    const std::string_view attribute =
        method == nullptr ? "" : own_attribute(*mention, method->receiver);
    if ((attribute.empty() && mention != info.node) || settled.contains(attribute) ||
        context.methods.contains(attribute))
      continue;
    const bool named =
        !attribute.empty() && std::ranges::find(hints.named, attribute) != hints.named.end();
    const Facts facts = [&](std::string_view name) {
      if (named && name == "attribute") return std::string("experts");
      if (name == "argument_count" && call_of(*mention) != nullptr)
        return std::to_string(arguments_of(*call_of(*mention)).size());
      const Node* capture = match.captures.find(name);
      return capture != nullptr ? std::string(capture->span.of(index_.masked()))
                                : fact(name, attribute, info, context);
    };
    if (!match.rule->accepts(facts)) continue;
    settled.insert(attribute);
    add_candidate({.set = {.name = std::string(attribute)},
                   .rule = match.rule->name,
                   .kind = match.rule->kind,
                   .refusal = match.rule->refusal},
                  info, context, candidates);
  }
  for (const RegionSummary& region : hints.standing) {
    if (!settled.insert(region.experts).second || region.kind > RegionKind::kLoop) continue;
    add_candidate({.set = {.name = region.experts},
                   .rule = "as-rewritten",
                   .kind = region.kind,
                   .refusal = {}},
                  info, context, candidates);
  }
  return candidates;
}

void Matcher::add_candidate(Candidate candidate, const ClassInfo& info, const ClassContext& context,
                            std::vector<Candidate>& candidates) {
  ExpertSet& set = candidate.set;
  const std::string made_by =
      fact(set.name.empty() ? "bases" : "constructor", set.name, info, context);
  set.stacked = candidate.kind != RegionKind::kLoop;
  set.keyed = made_by.find("ModuleDict") != std::string::npos;
  const auto holds_block = [&] {
    return std::ranges::any_of(classes_named_in(made_by), [&](const Definition* inner) {
      return inner != info.definition && is_block(*inner);
    });
  };
  const auto is_module_of_experts = [&] {
    return made_by.find("Experts(") != std::string::npos ||
           fact("definition", set.name, info, context).find("Parameter(") != std::string::npos;
  };
  candidate.constructed =
      set.keyed || made_by.find("ModuleList") != std::string::npos ||
      (!set.stacked && !set.name.empty() && is_module_of_experts() && !holds_block());
  // Where the called module has regions of its own, the toggle goes on its class.
  const bool delegates = set.stacked && holds_block();
  // A class that serves as another's experts is sharded from outside, however it holds its weights.
  const bool is_held = !candidate.kind && made_by.find("Parameter") != std::string::npos &&
                       index_.masked().find(concat("experts = ", info.definition->name, '(')) !=
                           std::string_view::npos;
  if (!delegates && !is_held) candidates.push_back(std::move(candidate));
}

}  // namespace epweave
