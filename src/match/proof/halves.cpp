#include "match/proof/halves.h"

#include <algorithm>
#include <tuple>

#include "contract/error.h"
#include "match/flow/lazy.h"
#include "syntax/nodes.h"
#include "text/strings.h"

namespace epweave {
namespace {

bool has_kind(const Objects& objects, Object::Kind kind) {
  return std::ranges::any_of(objects.direct, [&](const Object& one) { return one.kind == kind; });
}

bool only_counters(const Objects& objects) {
  return objects.through.empty() && std::ranges::all_of(objects.direct, [](const Object& object) {
           return object.kind == Object::Kind::kCounter;
         });
}

// Without what only names one link of a chain of calls, so that all its links are alike.
Objects sources_of(Objects objects) {
  std::erase_if(objects.direct,
                [](const Object& one) { return one.kind == Object::Kind::kDerived; });
  return objects;
}

void append(std::vector<Access>& to, std::vector<Access> more) {
  std::ranges::move(more, std::back_inserter(to));
}

}  // namespace

std::vector<const Node*> Halves::second_of(const Cut& cut) const {
  std::vector<const Node*> left;
  std::ranges::set_intersection(cut.rest, second, std::back_inserter(left),
                                [](auto* a, auto* b) { return a->span.begin < b->span.begin; });
  return left;
}

bool Halves::is_result(const Node& node) const {
  return std::ranges::any_of(
      cuts, [&](const Cut& cut) { return cut.call != nullptr && cut.call->node == &node; });
}

bool Halves::is_late(const Node& node) const {
  if (!is_statement_loop() || !in_first(node)) return false;
  return std::ranges::any_of(cuts, [&](const Cut& cut) {
    if (cut.call != nullptr && node.span.begin < cut.start->span.end) return false;
    return !every_path ||
           std::ranges::any_of(cut.rest, [&](const Node* part) { return part->contains(node); });
  });
}

bool Halves::in_second(const Node& node) const {
  for (const Cut& cut : cuts) {
    if (cut.call != nullptr && &node != cut.call->node && cut.call->node->contains(node))
      return false;
  }
  const auto next = std::ranges::lower_bound(second, node.span.end, {},
                                             [](const Node* part) { return part->span.end; });
  return next != second.end() && (*next)->contains(node);
}

MemoryCheck::MemoryCheck(const Halves& halves, const Flow& flow, const ClassContext& context,
                         const Aliases& aliases)
    : halves_(halves), flow_(flow), context_(context), aliases_(aliases) {
  const Effects effects(flow, context, aliases);
  std::vector<const Node*> results;
  first_ = effects.of(*halves.whole, halves.second, nullptr);
  for (const Cut& cut : halves.cuts) {
    if (cut.call == nullptr) continue;
    results.push_back(cut.call->node);
    append(first_, effects.of(*cut.call->node, {}, nullptr));
  }
  for (Access& access : first_) {
    // Code moved ahead of the second half meets even its own iteration's values out of order.
    if (halves.is_late(*access.node)) access.objects = access.objects.carried();
  }
  for (const Node* part : halves.second) append(second_, effects.of(*part, results, nullptr));
  for (const Cut& cut : halves.cuts) {
    if (cut.call == nullptr) continue;
    // The rows are only read at the exchange.
    for (const Node* rows : cut.call->operands)
      second_.push_back({Access::Kind::kRead, rows, aliases.of(*rows)});
    // The experts now run between the halves, so neither may change how they run.
    for (auto* half : {&first_, &second_})
      half->push_back({Access::Kind::kRead, &cut.call->member(), library_settings()});
    // Nor may the first leave them a note, such as which expert is about to run.
    second_.push_back({Access::Kind::kRead, &cut.call->member(), hidden_state()});
  }

  if (halves.is_statement_loop()) {
    if (const auto [reader, variable] = lazy_read_in(*halves.whole, flow, context);
        reader != nullptr) {
      throw Refusal(codes::kLoopState, variable->span.begin,
                    concat(quoted(*reader), " reads ", quoted(*variable),
                           " as the loop goes on, and the loop changes it"));
    }
  }
  for (const auto* half : {&first_, &second_}) {
    for (const Access& access : *half) {
      if (access.objects.through.size() > kMostAliases) {
        throw Refusal(codes::kLoopState, access.node->span.begin,
                      concat(quoted(*access.node), " could be any of more than ", kMostAliases,
                             " values that unseen functions were given"));
      }
      if (!has_kind(access.objects, Object::Kind::kClosure)) continue;
      throw Refusal(codes::kLoopShape, access.node->span.begin,
                    concat(quoted(*access.node),
                           " is a local function, which could read or change "
                           "any variable of the loop"));
    }
  }
  compare(second_, first_, /*from_second=*/true);
  compare(first_, second_, /*from_second=*/false);
}

void MemoryCheck::compare(const std::vector<Access>& writers, const std::vector<Access>& others,
                          bool from_second) {
  // Where the other half touches a result itself, and whether only its own iteration's.
  std::map<const Node*, bool> only_private;
  std::set<std::string_view> named;
  std::vector<const Access*> touches;
  for (const Access& other : others) {
    touches.push_back(&other);
    for (const Object& object : other.objects.direct) {
      named.insert(object.name);
      only_private.try_emplace(object.made_at, true).first->second &= aliases_.is_private(object);
    }
  }
  const auto cannot_meet = [&](const Object& object) {
    const auto touched = only_private.find(object.made_at);
    return touched == only_private.end() || (touched->second && aliases_.is_private(object));
  };
  // Writes that look alike to the other half meet the same accesses, and have the same hazards if
  // they have the same roots. That keeps a long loop from costing its length squared.
  struct Met {
    std::vector<const Access*> others;
    bool needs_roots = false;
    std::map<Roots, std::vector<Hazard>> hazards;
  };
  std::map<std::tuple<Access::Kind, Objects, std::string_view>, Met> alike;
  for (const Access& write : writers) {
    if (!write.writes()) continue;
    Objects visible = write.objects;
    std::erase_if(visible.direct, [&](const Object& object) {
      if (object.kind == Object::Kind::kDerived) return cannot_meet(object);
      return write.kind == Access::Kind::kWriteState && object.kind == Object::Kind::kExternal &&
             object.name != "self" && !named.contains(object.name) && !named.contains("self");
    });
    const std::string_view lane = is_lane(*write.node) ? write.node->text : "";
    const auto [entry, is_new] = alike.try_emplace({write.kind, std::move(visible), lane});
    Met& met = entry->second;
    for (const Access* other : is_new ? touches : std::vector<const Access*>()) {
      const Overlap found = overlap(write, *other, aliases_);
      if (found == Overlap::kNone || on_own_lanes(*write.node, *other->node)) continue;
      met.others.push_back(other);
      met.needs_roots |= found == Overlap::kUnknown;
    }
    const auto [known, is_first] =
        met.hazards.try_emplace(met.needs_roots ? roots_of(write) : Roots());
    if (is_first) known->second = hazards_of(write, met.others, from_second);
    for (Hazard hazard : known->second) {
      hazard.write = write.node;
      hazards_.push_back(hazard);
    }
  }
}

std::vector<Hazard> MemoryCheck::hazards_of(const Access& write,
                                            const std::vector<const Access*>& others,
                                            bool from_second) {
  std::vector<Hazard> found;
  for (const Access* other : others) {
    if (overlap(write, *other, aliases_) == Overlap::kUnknown) {
      // A guard runs before the loop, so it cannot tell apart values made within it.
      const Roots& written = roots_of(write);
      const Roots& touched = roots_of(*other);
      if (written.empty() || touched.empty()) continue;
      if (std::ranges::none_of(written, [&](auto& root) { return touched.contains(root); })) {
        unsure_writes_.insert(written.begin(), written.end());
        unsure_reads_.insert(touched.begin(), touched.end());
        continue;
      }
    }
    const bool counter = !from_second && !other->writes() && only_counters(write.objects) &&
                         other->node->is("identifier") && halves_.in_second(*other->node) &&
                         !has_kind(other->objects, Object::Kind::kContainer);
    found.push_back({write.node, other->node, from_second, counter});
    if (!counter) break;
  }
  return found;
}

// `buffer[i, ...]` in both halves is safe if `i` differs in every iteration.
bool MemoryCheck::on_own_lanes(const Node& write, const Node& other) const {
  return write.text == other.text && is_lane(write) && is_lane(other);
}

bool MemoryCheck::is_lane(const Node& name) const {
  if (!name.is("identifier") || !name.parent->is("subscript") || name.field != "value")
    return false;
  const Node& index = name.parent->get("subscript");
  const auto& sources = flow_.reaching(name).bindings;
  if (!index.is("identifier") || sources.size() != 1 ||
      flow_.reaching(index).bindings.size() != 1) {
    return false;
  }
  // The rows of a view, such as an expanded tensor, can overlap.
  const Node* value = sources.front().binding->value;
  const Objects objects = aliases_.of(name);
  if (value == nullptr || halves_.whole->contains(*value) || objects.direct.size() != 1 ||
      objects.direct.begin()->made_at != value || has_kind(objects, Object::Kind::kContainer)) {
    return false;
  }
  const Binding& counter = *flow_.reaching(index).bindings.front().binding;
  const bool nested =
      find_in_scope(*halves_.whole, {"for_statement", "while_statement"}).size() > 1;
  if (counter.owner != halves_.whole || nested || !counter.value->is("call")) return false;
  const std::string_view source = counter.value->get("function").text;
  if (source == "range") {
    return counter.pattern == counter.target && arguments_of(*counter.value).size() == 1;
  }
  return source == "enumerate" && !counter.pattern->children.empty() &&
         counter.pattern->children.front() == counter.target;
}

const MemoryCheck::Roots& MemoryCheck::roots_of(const Access& access) {
  const auto [known, is_new] = roots_.try_emplace(&access);
  if (!is_new) return known->second;
  Roots& roots = known->second = roots_of(*access.node, sources_of(access.objects));
  // What a method of the class touches shows in no expression here.
  for (const Object& object : access.objects.direct) {
    if (access.node->is("call") && object.name.starts_with("self.") &&
        context_.attributes.contains(std::string_view(object.name).substr(5))) {
      roots.insert(concat(flow_.function().receiver, object.name.substr(4)));
    }
  }
  return roots;
}

const MemoryCheck::Roots& MemoryCheck::roots_of(const Node& expression, const Objects& objects) {
  RootsByValue& roots = roots_by_objects_[objects];
  if (!roots.try_emplace(&expression).second) return roots[&expression];
  // Each value that is met for the first time, with the values in the loop that it is made from.
  std::vector<std::pair<const Node*, std::vector<const Node*>>> values{{&expression, {}}};
  for (std::size_t i = 0; i < values.size(); ++i) {
    for (const Node* use : flow_.uses(*values[i].first)) {
      const Node& value = flow_.is_receiver(*use) && use->field == "object" ? *use->parent : *use;
      if (!aliases_.deep(aliases_.of(value)).shares_source(objects)) continue;
      for (const Reach reach : flow_.reaching(*use).bindings) {
        const Binding& binding = *reach.binding;
        if (!halves_.whole->contains(*binding.target) || binding.value == nullptr) continue;
        values[i].second.push_back(binding.value);
        if (roots.try_emplace(binding.value).second) values.push_back({binding.value, {}});
      }
      if (!is_known_before_loop(*use, value)) continue;
      roots[values[i].first].insert(&value == use
                                        ? std::string(use->text)
                                        : concat(use->text, '.', value.get("attribute").text));
    }
  }
  std::ranges::sort(values, {}, [](const auto& entry) { return entry.first->span.end; });
  for (bool grew = true; grew;) {
    grew = false;
    for (const auto& [value, sources] : values) {
      Roots& own = roots[value];
      const std::size_t before = own.size();
      for (const Node* source : sources) {
        if (source != value) own.insert(roots[source].begin(), roots[source].end());
      }
      grew |= own.size() > before;
    }
  }
  return roots[&expression];
}

bool MemoryCheck::is_known_before_loop(const Node& use, const Node& value) const {
  if (&value != &use) {
    const bool holds_experts = std::ranges::any_of(halves_.cuts, [&](const Cut& cut) {
      return cut.call != nullptr && std::ranges::any_of(cut.call->uses, [&](const auto* member) {
               return aliases_.of(value).shares_source(aliases_.of(*member->value));
             });
    });
    return !holds_experts && !context_.methods.contains(value.get("attribute").text);
  }
  if (!flow_.is_local(use.text)) return call_of(use) == nullptr;
  const bool from_outside = std::ranges::any_of(flow_.reaching(use).bindings, [&](Reach reach) {
    return !halves_.whole->contains(*reach.binding->target);
  });
  if (from_outside && flow_.reaching(use.text, *halves_.whole).maybe_unbound) {
    throw Refusal(codes::kLoopState, use.span.begin,
                  concat(quoted(use),
                         " may share memory with what the loop changes, and cannot be "
                         "checked because it is not always assigned"));
  }
  return from_outside;
}

}  // namespace epweave
