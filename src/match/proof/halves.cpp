#include "match/proof/halves.h"

#include <algorithm>

#include "contract/error.h"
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

bool shares_source(const Objects& left, const Objects& right) {
  for (const auto* ours : {&left.direct, &left.through}) {
    for (const auto* theirs : {&right.direct, &right.through}) {
      if (std::ranges::find_first_of(*ours, *theirs, &Object::same_source) != ours->end()) {
        return true;
      }
    }
  }
  return false;
}

void append(std::vector<Access>& to, std::vector<Access> more) {
  std::ranges::move(more, std::back_inserter(to));
}

}  // namespace

bool Halves::in_second(const Node& node) const {
  if (&node != call && call->contains(node)) return false;
  return std::ranges::any_of(second, [&](const Node* part) { return part->contains(node); });
}

MemoryCheck::MemoryCheck(const Halves& halves, const Flow& flow, const ClassContext& context,
                         const Aliases& aliases)
    : halves_(halves), flow_(flow), context_(context), aliases_(aliases) {
  const Effects effects(flow, context, aliases);
  first_ = effects.of(*halves.whole, halves.second, halves.call);
  append(first_, effects.of(*halves.call, {}, halves.call));
  for (Access& access : first_) {
    // Code moved ahead of the second half meets even its own iteration's values out of order.
    if (halves.is_late(*access.node)) access.objects = access.objects.carried();
  }
  for (const Node* part : halves.second) append(second_, effects.of(*part, {halves.call}, nullptr));
  // The rows are only read at the exchange.
  const Node* rows = arguments_of(*halves.call).front();
  second_.push_back({Access::Kind::kRead, rows, aliases.of(*rows)});
  // The experts now run between the halves, so neither may change how they run.
  for (auto* half : {&first_, &second_})
    half->push_back({Access::Kind::kRead, &halves.call->get("function"), library_settings()});
  // Nor may the first leave them a note, such as which expert is about to run.
  second_.push_back({Access::Kind::kRead, &halves.call->get("function"), hidden_state()});

  for (const auto* half : {&first_, &second_}) {
    for (const Access& access : *half) {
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
  for (const Access& write : writers) {
    if (!write.writes()) continue;
    for (const Access& other : others) {
      const Overlap found = overlap(write, other, aliases_);
      if (found == Overlap::kNone || on_own_lanes(*write.node, *other.node)) continue;
      // A guard runs before the loop, so it cannot tell apart values made within it.
      const std::vector<std::string> written = roots_of({&write});
      const std::vector<std::string> touched = roots_of({&other});
      if (found == Overlap::kUnknown &&
          std::ranges::find_first_of(written, touched) == written.end()) {
        if (written.empty() || touched.empty()) continue;
        unsure_writes_.push_back(&write);
        unsure_reads_.push_back(&other);
        continue;
      }
      const bool counter = !from_second && !other.writes() && only_counters(write.objects) &&
                           other.node->is("identifier") && halves_.in_second(*other.node) &&
                           !has_kind(other.objects, Object::Kind::kContainer);
      hazards_.push_back({write.node, other.node, from_second, counter});
    }
  }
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

std::vector<std::string> MemoryCheck::roots_of(const std::vector<const Access*>& accesses) const {
  std::vector<std::string> roots;
  for (const Access* access : accesses) {
    std::set<const Binding*> seen;
    std::vector<const Node*> pending{access->node};
    while (!pending.empty()) {
      const Node& expression = *pending.back();
      pending.pop_back();
      for (const Node* use : flow_.uses(expression)) {
        const Node& value = flow_.is_receiver(*use) && use->field == "object" ? *use->parent : *use;
        if (!shares_source(aliases_.deep(aliases_.of(value)), access->objects)) continue;
        for (const Reach reach : flow_.reaching(*use).bindings) {
          const Binding& binding = *reach.binding;
          if (halves_.whole->contains(*binding.target) && binding.value != nullptr &&
              seen.insert(&binding).second) {
            pending.push_back(binding.value);
          }
        }
        if (is_known_before_loop(*use, value)) {
          roots.push_back(&value == use ? std::string(use->text)
                                        : concat(use->text, '.', value.get("attribute").text));
        }
      }
    }
    // What a method of the class touches shows in no expression here.
    for (const Object& object : access->objects.direct) {
      if (access->node->is("call") && object.name.starts_with("self.") &&
          context_.attributes.contains(std::string_view(object.name).substr(5))) {
        roots.push_back(concat(flow_.function().receiver, object.name.substr(4)));
      }
    }
  }
  std::ranges::sort(roots);
  roots.erase(std::ranges::unique(roots).begin(), roots.end());
  return roots;
}

bool MemoryCheck::is_known_before_loop(const Node& use, const Node& value) const {
  if (&value != &use) {
    const bool holds_experts =
        shares_source(aliases_.of(value), aliases_.of(halves_.call->get("function")));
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
