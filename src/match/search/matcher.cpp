#include "match/search/matcher.h"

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

// `n` for `nn.Parameter(torch.empty(n, ...))`.
std::string_view first_size(const Node& constructor) {
  const Node* size = &constructor;
  while (size->is("call") || is_sequence(*size)) {
    const Node& parts = size->is("call") ? size->get("arguments") : *size;
    if (parts.children.empty()) return {};
    size = parts.children.front();
    while (size->is("binary_operator") && size->get("left").is("call")) size = &size->get("left");
  }
  return size->text;
}

// Whether the mention is indexed or iterated.
bool takes_members(const Node& mention) {
  const Node& user = *mention.parent;
  if (mention.field == "value") return user.is("subscript");
  if (mention.field == "right") return user.is({"for_statement", "for_in_clause"});
  if (mention.field == "object") return is_one_of(user.get("attribute").text, {"items", "values"});
  const Node* call = call_taking(mention);
  return call != nullptr && is_one_of(called_name(*call), {"zip", "enumerate"});
}

// As in `self.lora[self.active].pairs[i](x)`, in a loop over the experts.
bool calls_within_entry(const Node& mention) {
  const Node& entry = *mention.parent;
  if (mention.field != "value" || !entry.is("subscript") || entry.field != "object") return false;
  const Node* loop = enclosing_loop(mention);
  const Node* range = loop != nullptr ? loop->find("right") : nullptr;
  if (range == nullptr || range->text.find("expert") == std::string_view::npos) return false;
  const Node& key = entry.get("subscript");
  const Node& list = *entry.parent;
  return (key.is({"attribute", "string"}) || key.text.find("adapter") != std::string_view::npos) &&
         list.field == "value" && list.parent->is("subscript") && call_of(*list.parent) != nullptr;
}

std::string access_at(const Node& mention) {
  if (calls_within_entry(mention)) return "within an entry";
  return takes_members(mention) ? "members" : "";
}

bool is_called_with_number(const Node& mention, const FunctionInfo& method) {
  const Node* call = call_of(mention);
  if (call == nullptr) return false;
  const Node* outer = call;
  while (!opens_scope(*outer) && !is_loop(*outer) && !is_comprehension(*outer))
    outer = outer->parent;
  return !opens_scope(*outer) && number_given_to(*call, Flow(method)) != nullptr;
}

}  // namespace

bool Matcher::may_match(const Definition& definition) const {
  if (names_factory(definition)) return true;
  return std::ranges::any_of(index_.lineage(definition), [&](const Definition* ancestor) {
    if (!rules_.may_match_class(definition.name, ancestor->span.of(index_.masked()))) return false;
    return ancestor == &definition ||
           rules_.may_match_class(definition.name, inherited_text(index_, *ancestor));
  });
}

// Whether it calls a function of the file that may make experts.
bool Matcher::names_factory(const Definition& definition) const {
  const auto has = [&](const Definition& code, std::string_view text) {
    return code.span.of(index_.masked()).find(text) != std::string_view::npos;
  };
  if (!factories_) {
    factories_.emplace();
    for (const Definition& function : index_.definitions()) {
      if (!function.is_class && function.parent == nullptr &&
          (has(function, "Parameter(") || has(function, "ModuleList(")) &&
          rules_.may_match_class({}, function.span.of(index_.masked()))) {
        factories_->push_back(concat(function.name, '('));
      }
    }
  }
  return definition.is_class &&
         std::ranges::any_of(*factories_, [&](const auto& call) { return has(definition, call); });
}

BlockContract Matcher::match(const Definition& definition, const Hints& hints) {
  Subject subject(definition, index_, rules_, original_);
  std::erase_if(settled_, [&](const auto& entry) { return entry.first == &definition; });
  std::vector<Candidate> candidates;
  add_finds(subject, hints, /*fallback=*/false, candidates);
  add_standing(subject, hints, /*gathered=*/false, candidates);
  subject.set_container(std::ranges::any_of(
      candidates, [](const Candidate& candidate) { return candidate.set.name.empty(); }));
  add_finds(subject, hints, /*fallback=*/true, candidates);
  add_standing(subject, hints, /*gathered=*/true, candidates);
  add_named(subject, hints, candidates);
  for (Candidate& one : candidates)
    one.stands = std::ranges::count(hints.standing, one.set.name, &RegionSummary::experts) > 0;
  // `self.experts.members` are the experts, and not their holder.
  const std::vector<Candidate> all = candidates;
  std::erase_if(candidates, [&](const Candidate& holder) {
    return !holder.set.stacked && std::ranges::any_of(all, [&](const Candidate& inner) {
      return inner.set.name.starts_with(holder.set.name + '.');
    });
  });
  if (std::ranges::any_of(candidates, [](const Candidate& one) { return one.set.stack; }))
    add_companions(subject, candidates);
  return prove_block(subject.info(), candidates, subject.context());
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

void Matcher::add_finds(const Subject& subject, const Hints& hints, bool fallback,
                        std::vector<Candidate>& candidates) {
  const ClassInfo& info = subject.info();
  const ClassContext& context = subject.context();
  const FunctionInfo* constructor = info.method("__init__");
  const Span skipped = constructor != nullptr ? constructor->node->span : Span{};
  std::set<std::pair<const Rule*, std::string>> turned_down;
  for (const RuleMatch& match : rules_.matches(*info.tree, skipped, fallback)) {
    const Node* mention = match.captures.find("experts");
    if (mention == nullptr) continue;
    const FunctionInfo* method = method_holding(info, *mention);
    const std::string attribute = method == nullptr ? "" : set_named_by(*mention, method->receiver);
    const bool is_indirect = attribute.find_first_of(".*") != std::string::npos;
    if ((attribute.empty() && mention != info.node) || (is_indirect && !fallback) ||
        settled_.contains({info.definition, attribute}) || context.methods.contains(attribute) ||
        turned_down.contains({match.rule, attribute})) {
      continue;
    }
    const bool named =
        !attribute.empty() && std::ranges::find(hints.named, attribute) != hints.named.end();
    bool depends_on_mention = false;
    const Facts facts = [&](std::string_view name) {
      if (named && name == "attribute") return std::string("experts");
      const Node* capture = match.captures.find(name);
      depends_on_mention |= capture != nullptr || is_one_of(name, {"argument_count", "access"});
      if (name == "access") return access_at(*mention);
      if (name == "argument_count" && call_of(*mention) != nullptr)
        return std::to_string(arguments_of(*call_of(*mention)).size());
      return capture != nullptr ? std::string(capture->span.of(index_.masked()))
                                : subject.fact(name, attribute);
    };
    if (!match.rule->accepts(facts)) {
      if (!depends_on_mention) turned_down.emplace(match.rule, attribute);
      continue;
    }
    // A list cannot be called, so the arm that would call it is dead.
    if (call_of(*mention) != nullptr && !attribute.ends_with('*') &&
        subject.is_only_list(attribute))
      continue;
    Candidate candidate{.set = {.name = attribute},
                        .rule = match.rule->name,
                        .kind = match.rule->kind,
                        .cause = match.rule->cause,
                        .fallback = fallback};
    const auto stands_stacked = [&](const RegionSummary& region) {
      return region.experts == attribute && region.kind < RegionKind::kLoop;
    };
    candidate.set.numbered = candidate.kind && *candidate.kind < RegionKind::kLoop &&
                             method != nullptr && is_called_with_number(*mention, *method) &&
                             std::ranges::none_of(hints.standing, stands_stacked);
    add_candidate(std::move(candidate), subject, candidates);
  }
}

// What was gathered comes after all rules, since the class may since have become fit for batching.
void Matcher::add_standing(const Subject& subject, const Hints& hints, bool gathered,
                           std::vector<Candidate>& candidates) {
  for (const RegionSummary& region : hints.standing) {
    if ((gathered ? region.kind != RegionKind::kGather : region.kind > RegionKind::kInline) ||
        settled_.contains({subject.info().definition, region.experts})) {
      continue;
    }
    add_candidate({.set = {.name = region.experts},
                   .rule = "as-rewritten",
                   .kind = region.kind,
                   .cause = "was gathered when the class was rewritten",
                   .named = gathered && subject.may_have(region.experts)},
                  subject, candidates);
  }
}

void Matcher::add_named(const Subject& subject, const Hints& hints,
                        std::vector<Candidate>& candidates) {
  for (const std::string& name : hints.named) {
    if (!subject.may_have(name)) continue;
    if (!settled_.contains({subject.info().definition, name})) {
      add_candidate({.set = {.name = name},
                     .rule = "declared",
                     .kind = RegionKind::kGather,
                     .cause = "is not called in a way that any rule knows"},
                    subject, candidates);
    }
    for (Candidate& candidate : candidates) candidate.named |= candidate.set.name == name;
  }
}

void Matcher::add_candidate(Candidate candidate, const Subject& subject,
                            std::vector<Candidate>& candidates) {
  const std::string name = candidate.set.name;
  settled_.emplace(subject.info().definition, name);
  const bool numbered = candidate.set.numbered;
  const bool gathers = candidate.kind == RegionKind::kGather;
  const bool is_list = subject.holds(rules_.holders().list, name);
  const bool stacked =
      gathers || (candidate.kind != RegionKind::kLoop && candidate.kind != RegionKind::kInline);
  ExpertSet& set = candidate.set = subject.set_named(name, stacked);
  set.numbered = numbered;
  if (numbered) candidate.kind = RegionKind::kLoop;
  const auto holds_block = [&] {
    const std::string text = subject.fact(name.empty() ? "bases" : "constructor", name);
    return std::ranges::any_of(subject.classes_named_in(text), [&](const Definition* inner) {
      return inner != subject.info().definition && is_block(*inner);
    });
  };
  candidate.one_module = !stacked && !is_list && !set.stack && !name.empty() &&
                         subject.holds(rules_.holders().module, name) && !holds_block();
  const std::string& made_by = subject.origins().constructor(name);
  candidate.unseen = !stacked && !is_list && !set.stack && !candidate.fallback &&
                     made_by.find_first_not_of("[{") == 0 && !holds_block();
  // Reading a submodule's experts does not make a class their block.
  candidate.constructed =
      (is_list || set.stack || candidate.one_module) && name.find('.') == std::string::npos;
  // Where the called module has regions of its own, the toggle goes on its class.
  if (!stacked || numbered || (gathers && is_list) || !holds_block())
    candidates.push_back(std::move(candidate));
}

// Biases and scales that are stacked as the weights are, and indexed or broadcast with them.
void Matcher::add_companions(const Subject& subject, std::vector<Candidate>& candidates) const {
  const Candidate stack =
      *std::ranges::find_if(candidates, [](const Candidate& one) { return one.set.stack; });
  const auto& attributes = subject.context().attributes;
  if (!attributes.contains(stack.set.name)) return;
  const std::string_view count = first_size(*attributes.at(stack.set.name).front());
  for (const FunctionInfo& method : subject.info().methods) {
    const Node* first = find_node(method.body(), [&](const Node& node) {
      const std::string_view own = own_attribute(node, method.receiver);
      return !own.empty() && std::ranges::any_of(candidates, [&](const Candidate& one) {
        return one.set.stack && one.set.name == own;
      });
    });
    if (first == nullptr || method.name == "__init__") continue;
    const Node& statement = statement_of(*first);
    walk(*statement.parent, [&](const Node& node) {
      const std::string own(own_attribute(node, method.receiver));
      const auto is_own = [&](const Candidate& one) { return one.set.name == own; };
      if (node.span.begin < statement.span.begin || !attributes.contains(own) ||
          attributes.at(own).size() != 1 || std::ranges::any_of(candidates, is_own) ||
          first_size(*attributes.at(own).front()) != count ||
          !subject.holds(rules_.holders().stack, own) ||
          subject.holds(rules_.holders().gate, own)) {
        return true;
      }
      candidates.push_back(stack);
      candidates.back().set.name = own;
      return true;
    });
  }
}

}  // namespace epweave
