#include "match/flow/aliases.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

#include "syntax/nodes.h"
#include "text/strings.h"

namespace epweave {
namespace {

using ObjectKind = Object::Kind;

constexpr std::size_t kMostExternals = 32;

Objects made(ObjectKind kind, const Node& node) {
  return {.direct = {{.kind = kind, .made_at = &node, .name = {}}}, .through = {}};
}

Objects external(std::string name) {
  return {.direct = {{.kind = ObjectKind::kExternal, .name = std::move(name)}}, .through = {}};
}

Object uncarried(Object object) {
  object.carried = false;
  return object;
}

bool is_container(const Object& object) { return object.kind == ObjectKind::kContainer; }

Object named(std::string_view name) {
  return {.kind = ObjectKind::kExternal, .name = std::string(name)};
}

// The externals that `wildcard` stands for, and itself.
auto family_in(const std::set<Object>& objects, std::string_view wildcard) {
  Object bound = named(wildcard.substr(0, wildcard.size() - 1));
  const auto first = objects.lower_bound(bound);
  ++bound.name.back();
  return std::ranges::subrange(first, objects.lower_bound(bound));
}

bool has_source(const std::set<Object>& objects, const Object& object) {
  const auto found = objects.lower_bound(uncarried(object));
  return found != objects.end() && found->same_source(object);
}

bool add_widening(std::set<Object>& through, const std::set<Object>& more) {
  const auto is_covered = [&](const Object& object) {
    if (object.kind != ObjectKind::kExternal) {
      // Widening can still take the externals out again.
      return object.kind == ObjectKind::kDerived ||
             through.size() > kMostAliases + 2 * kMostExternals;
    }
    return (object.name.starts_with("global ") && through.contains(named(kAnyGlobal))) ||
           (object.name.starts_with("self.") && through.contains(named(kAnyAttribute)));
  };
  bool grew = false;
  for (const Object& object : more) {
    if (!is_covered(object)) grew |= through.insert(object).second;
  }
  if (!grew) return false;
  for (const std::string_view wildcard : {kAnyGlobal, kAnyAttribute}) {
    const auto family = family_in(through, wildcard);
    if (through.contains(named(wildcard)) ||
        std::cmp_greater(std::ranges::distance(family), kMostExternals)) {
      through.erase(family.begin(), family.end());
      through.insert(named(wildcard));
    }
  }
  return true;
}

}  // namespace

bool Objects::add(const Objects& other) {
  const std::size_t before = direct.size();
  direct.insert(other.direct.begin(), other.direct.end());
  const bool more = add_widening(through, other.through);
  return more || direct.size() > before;
}

void Objects::add_through(const Objects& other) {
  add_widening(through, other.direct);
  add_widening(through, other.through);
}

bool Objects::shares_source(const Objects& other) const {
  const auto any_with = [](const Objects& wide, const Objects& rest) {
    return std::ranges::any_of(std::array{kAnyGlobal, kAnyAttribute}, [&](auto wildcard) {
      return wide.through.contains(named(wildcard)) && !(family_in(rest.direct, wildcard).empty() &&
                                                         family_in(rest.through, wildcard).empty());
    });
  };
  for (const auto* ours : {&direct, &through}) {
    for (const auto* theirs : {&other.direct, &other.through}) {
      const auto [few, many] =
          std::minmax(ours, theirs, [](auto* a, auto* b) { return a->size() < b->size(); });
      if (std::ranges::any_of(*few, [&](const Object& one) { return has_source(*many, one); })) {
        return true;
      }
    }
  }
  return any_with(*this, other) || any_with(other, *this);
}

Objects Objects::carried() const {
  const auto mark = [](const std::set<Object>& objects) {
    std::set<Object> marked;
    for (Object object : objects) {
      object.carried = object.made_at != nullptr;
      marked.insert(std::move(object));
    }
    return marked;
  };
  return {mark(direct), mark(through)};
}

Aliases::Aliases(const Flow& flow, const ClassContext& context, const Node* expert_call,
                 const Node* iteration, std::vector<const Node*> more_calls)
    : flow_(flow),
      context_(context),
      expert_call_(expert_call),
      iteration_(iteration),
      more_calls_(std::move(more_calls)) {
  const Node& body = flow.function().body();
  if (expert_call == nullptr) {
    solve(*flow.function().node);
    return;
  }
  loop_ = &statement_of(*expert_call);
  for (const Node* outer = loop_; outer != &body; outer = outer->parent) {
    if (is_loop(*outer)) loop_ = outer;
  }
  if (!flow.aliases_) flow.aliases_ = std::make_shared<Aliases>(flow, context, nullptr, nullptr);
  outside_ = flow.aliases_.get();
  solve(*loop_);
}

bool Aliases::is_expert_call(const Node& call) const {
  return &call == expert_call_ || std::ranges::find(more_calls_, &call) != more_calls_.end();
}

void Aliases::solve(const Node& root) {
  const auto stores =
      find_in_scope(loop_ != nullptr ? root : root.get("body"), {"assignment", "call"});
  do {
    changed_ = false;
    for (const Binding& binding : flow_.bindings()) {
      if (!root.contains(*binding.target)) continue;
      const Objects objects = of_binding(binding);
      changed_ |= bound_[&binding].add(objects);
    }
    for (const Node* node : stores) record_stores(*node);
  } while (changed_);
}

const Objects* Aliases::value_of(const Binding& binding) const {
  if (outside_ != nullptr && !loop_->contains(*binding.target)) return outside_->value_of(binding);
  const auto found = bound_.find(&binding);
  return found == bound_.end() ? nullptr : &found->second;
}

Objects& Aliases::contents_of(const Object& holder) const {
  const auto [contents, is_new] = contents_.try_emplace(uncarried(holder));
  if (is_new && outside_ != nullptr && outside_->stored_at_.contains(contents->first)) {
    for (const auto& [site, value] : outside_->stored_at_.at(contents->first)) {
      if (!loop_->contains(*site)) contents->second.add(value);
    }
  }
  return contents->second;
}

bool Aliases::is_private(const Object& object) const {
  return iteration_ != nullptr && object.made_at != nullptr && !object.carried &&
         iteration_->contains(*object.made_at);
}

Objects Aliases::of_binding(const Binding& binding) const {
  using Kind = Binding::Kind;
  if (binding.kind == Kind::kParameter) return external(std::string(binding.target->text));
  if (binding.value == nullptr) return {};
  if (binding.kind == Kind::kAugment) {
    Objects objects = of_name(*binding.target);
    store(objects, elements(of(*binding.value)), *binding.owner);
    if (objects.direct.empty()) objects.add(made(ObjectKind::kCounter, *binding.owner));
    return objects;
  }
  const Node& value = unparenthesized(*binding.value);
  const auto& targets = binding.pattern->children;
  const auto position = std::ranges::find(targets, binding.target);
  if (binding.kind == Kind::kAssign && is_sequence(value) && position != targets.end() &&
      value.children.size() == targets.size() &&
      context_.index.hidden_code_in(context_.index.with_star(*binding.owner)).empty()) {
    return of(*value.children[position - targets.begin()]);
  }
  Objects objects = binding.kind == Kind::kIterate ? elements(of(value)) : of(value);
  for (const Node* part = binding.target; part != binding.pattern; part = part->parent) {
    objects.add(elements(objects));
  }
  return objects;
}

Objects Aliases::of(const Node& expression) const {
  const Node& node = unparenthesized(expression);
  if (node.is("identifier")) return of_name(node);
  if (node.is("call")) return of_call(node);
  if (node.is("subscript")) return elements(of(node.get("value")));
  if (node.is("attribute")) {
    const std::string_view name = node.get("attribute").text;
    if (flow_.is_receiver(node.get("object"))) {
      Objects objects = external(concat("self.", name));
      objects.add(elements(objects));
      return objects;
    }
    return context_.vocabulary.metadata.has(name) ? Objects{} : elements(of(node.get("object")));
  }
  if (node.is({"binary_operator", "unary_operator", "comparison_operator"})) {
    return of_operator(node);
  }
  if (opens_scope(node)) return made(ObjectKind::kClosure, node);
  if (node.is({"string", "concatenated_string", "not_operator", "slice"})) return {};

  Objects parts;
  if (node.is("generator_expression")) {  // Lazy: it reads its variables when it is advanced.
    for (const Node* use : flow_.uses(node)) parts.add(of_name(*use));
  }
  for (const Node* child : node.children) {
    const bool tested = node.is("conditional_expression") && child == node.children[1];
    if (!tested && (!is_comprehension(node) || child->field == "body")) parts.add(of(*child));
  }
  const bool collects =
      is_sequence(node) || is_comprehension(node) || node.is({"dictionary", "set"});
  return collects ? container(node, parts) : parts;
}

Objects Aliases::of_name(const Node& name) const {
  if (flow_.is_receiver(name)) return external(context_.is_container ? "the experts" : "self");
  if (!flow_.is_local(name.text)) {
    if (context_.vocabulary.namespaces.has(name.text)) return {};
    return external(concat("global ", name.text));
  }
  const auto add = [&](Reach reach, Objects& objects) {
    const Objects* bound = value_of(*reach.binding);
    if (bound == nullptr) return;
    const bool carried =
        reach.around != nullptr && expert_call_ != nullptr && reach.around->contains(*expert_call_);
    objects.add(carried ? bound->carried() : *bound);
  };
  const auto is_outside = [&](Reach reach) {
    return outside_ != nullptr && !loop_->contains(*reach.binding->target);
  };
  const auto& reaching = flow_.reaching(name).bindings;
  const auto [settled, is_new] = from_outside_.try_emplace(&name);
  for (const Reach reach : reaching) {
    if (is_new && is_outside(reach)) add(reach, settled->second);
  }
  Objects objects = settled->second;
  for (const Reach reach : reaching) {
    if (!is_outside(reach)) add(reach, objects);
  }
  return objects;
}

Objects Aliases::of_operator(const Node& node) const {
  Objects operands;
  for (const Node* child : node.children) {
    Objects operand = of(*child);
    operands.direct.merge(operand.direct);
    operands.add(operand);
  }
  if (operands.direct.empty()) return {};   // Arithmetic on plain numbers.
  if (node.shape == "+$") return operands;  // Unary plus returns a tensor itself.
  Objects result = made(ObjectKind::kTensor, node);
  std::erase_if(operands.direct, [](const Object& object) { return !is_container(object); });
  operands.through.clear();
  if (!operands.direct.empty()) result = container(node, elements(operands));
  return result;
}

Objects Aliases::of_call(const Node& call) const {
  if (is_expert_call(call)) return made(ObjectKind::kTensor, call);
  const Vocabulary& known = context_.vocabulary;
  const Callee callee = callee_of(call, flow_, context_);
  const auto values = argument_values(call);
  const bool method = callee.kind == Callee::Kind::kMethod;
  const bool by_name = method || callee.kind == Callee::Kind::kLibrary;

  if (callee.kind == Callee::Kind::kLibrary && callee.name == "slice") return of_slice(call);
  if (by_name) {
    if (known.scalars.has(callee.name) && !(method && known.views.has(callee.name))) return {};
    if (known.metadata.has(callee.name)) return {};
    for (const Node* value : values) {
      if (value->parent->is("keyword_argument") && value->parent->get("name").text == "out") {
        return of(*value);
      }
    }
    const bool in_place = std::ranges::any_of(arguments_of(call), [](const Node* argument) {
      return argument->is("keyword_argument") && argument->get("name").text == "inplace";
    });
    if (!in_place && (known.fresh.has(callee.name) || known.like.has(callee.name))) {
      return made(ObjectKind::kTensor, call);
    }
    // `x.to(y)` and `x.mul_(y)` give x, and never y.
    if (method && (known.views.has(callee.name) || callee.name.ends_with('_'))) {
      return elements(of(*callee.object));
    }
  }

  Objects inputs;
  for (const Node* value : values) inputs.add(of(*value));
  if (callee.object != nullptr && callee.kind != Callee::Kind::kSubmodule) {
    inputs.add(of(*callee.object));
  }
  if (by_name && known.containers.has(callee.name)) return container(call, elements(inputs));
  if (by_name && (known.views.has(callee.name) || callee.name.ends_with('_') ||
                  known.mutators.has(callee.name))) {
    return elements(inputs);
  }
  const Objects given = deep(inputs);
  const bool none = given.direct.empty() && given.through.empty();
  Objects result = made(none ? ObjectKind::kOpaque : ObjectKind::kDerived, call);
  result.add_through(given);
  return result;
}

// A slice holds its bounds. Those that may be plain numbers are left to the check at run time.
Objects Aliases::of_slice(const Node& call) const {
  Objects bounds;
  for (const Node* value : argument_values(call)) {
    for (const Object& object : of(*value).direct) {
      if (object.kind == ObjectKind::kTensor && object.made_at->is("call"))
        bounds.direct.insert(object);
    }
  }
  return bounds.direct.empty() ? bounds : container(call, bounds);
}

Objects Aliases::container(const Node& node, const Objects& contents) const {
  Objects holder = made(ObjectKind::kContainer, node);
  store(holder, contents, node);
  return holder;
}

Objects Aliases::elements(const Objects& objects) const {
  Objects found;
  found.through = objects.through;
  for (const Object& object : objects.direct) {
    if (!is_container(object)) found.direct.insert(object);
    if (object.kind == ObjectKind::kTensor) continue;
    const Objects& contents = contents_of(object);
    found.add(is_private(object) ? contents : contents.carried());
  }
  return found;
}

Objects Aliases::deep(const Objects& objects) const {
  Objects found = objects;
  const auto add_contents = [&](const Object& object) {
    if (object.kind == ObjectKind::kTensor) return false;
    const Objects& contents = contents_of(object);
    return found.add(is_private(object) ? contents : contents.carried());
  };
  while (std::ranges::count_if(found.direct, add_contents) > 0) {
  }
  return found;
}

// Storing into a tensor copies, so only containers come to hold what is stored.
void Aliases::store(const Objects& holders, const Objects& value, const Node& site) const {
  for (const Object& holder : holders.direct) {
    if (is_container(holder)) store(holder, value, site);
  }
}

void Aliases::store(const Object& holder, const Objects& value, const Node& site) const {
  changed_ |= contents_of(holder).add(value);
  if (outside_ == nullptr) stored_at_[uncarried(holder)][&site].add(value);
}

void Aliases::record_stores(const Node& node) {
  if (node.is("call")) {
    const Callee callee = callee_of(node, flow_, context_);
    if (callee.kind != Callee::Kind::kMethod || !context_.vocabulary.mutators.has(callee.name)) {
      return;
    }
    for (const Node* value : argument_values(node)) store(of(*callee.object), of(*value), node);
    return;
  }
  const Node& target = node.get("left");
  const Node* value = node.find("right");
  if (value == nullptr) return;
  if (target.is("subscript")) store(of(target.get("value")), of(*value), node);
  if (target.is("attribute")) {
    const Node& object = target.get("object");
    const Objects stored = of(*value);
    for (const Object& holder : of(flow_.is_receiver(object) ? target : object).direct) {
      if (holder.kind != ObjectKind::kTensor) store(holder, stored, node);
    }
  }
}

}  // namespace epweave
