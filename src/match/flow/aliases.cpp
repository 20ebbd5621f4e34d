#include "match/flow/aliases.h"

#include <algorithm>

#include "syntax/nodes.h"
#include "text/strings.h"

namespace epweave {
namespace {

using ObjectKind = Object::Kind;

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

}  // namespace

bool Objects::add(const Objects& other) {
  const std::size_t before = direct.size() + through.size();
  direct.insert(other.direct.begin(), other.direct.end());
  through.insert(other.through.begin(), other.through.end());
  return direct.size() + through.size() > before;
}

void Objects::add_through(const Objects& other) {
  through.insert(other.direct.begin(), other.direct.end());
  through.insert(other.through.begin(), other.through.end());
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
                 const Node* iteration)
    : flow_(flow), context_(context), expert_call_(expert_call), iteration_(iteration) {
  const auto stores = find_in_scope(flow.function().body(), {"assignment", "call"});
  do {
    changed_ = false;
    for (const Binding& binding : flow.bindings()) {
      const Objects objects = of_binding(binding);
      changed_ |= bound_[&binding].add(objects);
    }
    for (const Node* node : stores) record_stores(*node);
  } while (changed_);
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
    store(objects, elements(of(*binding.value)));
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
  Objects objects;
  for (const Reach reach : flow_.reaching(name).bindings) {
    const auto bound = bound_.find(reach.binding);
    if (bound == bound_.end()) continue;
    const bool carried =
        reach.around != nullptr && expert_call_ != nullptr && reach.around->contains(*expert_call_);
    objects.add(carried ? bound->second.carried() : bound->second);
  }
  return objects;
}

Objects Aliases::of_operator(const Node& node) const {
  Objects operands;
  for (const Node* child : node.children) operands.add(of(*child));
  if (operands.direct.empty()) return {};   // Arithmetic on plain numbers.
  if (node.shape == "+$") return operands;  // Unary plus returns a tensor itself.
  Objects result = made(ObjectKind::kTensor, node);
  std::erase_if(operands.direct, [](const Object& object) { return !is_container(object); });
  operands.through.clear();
  if (!operands.direct.empty()) result = container(node, elements(operands));
  return result;
}

Objects Aliases::of_call(const Node& call) const {
  if (&call == expert_call_) return made(ObjectKind::kTensor, call);
  const Vocabulary& known = context_.vocabulary;
  const Callee callee = callee_of(call, flow_, context_);
  const auto values = argument_values(call);
  const bool method = callee.kind == Callee::Kind::kMethod;
  const bool by_name = method || callee.kind == Callee::Kind::kLibrary;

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
  Objects result = made(ObjectKind::kOpaque, call);
  result.add_through(deep(inputs));
  return result;
}

Objects Aliases::container(const Node& node, const Objects& contents) const {
  Objects holder = made(ObjectKind::kContainer, node);
  store(holder, contents);
  return holder;
}

Objects Aliases::elements(const Objects& objects) const {
  Objects found;
  found.through = objects.through;
  for (const Object& object : objects.direct) {
    if (!is_container(object)) found.direct.insert(object);
    const auto contents = contents_.find(uncarried(object));
    if (contents == contents_.end()) continue;
    found.add(is_private(object) ? contents->second : contents->second.carried());
  }
  return found;
}

Objects Aliases::deep(const Objects& objects) const {
  Objects found = objects;
  while (found.add(elements(found))) {
  }
  return found;
}

// Storing into a tensor copies, so only containers come to hold what is stored.
void Aliases::store(const Objects& holders, const Objects& value) const {
  for (const Object& holder : holders.direct) {
    if (is_container(holder)) changed_ |= contents_[uncarried(holder)].add(value);
  }
}

void Aliases::record_stores(const Node& node) {
  if (node.is("call")) {
    const Callee callee = callee_of(node, flow_, context_);
    if (callee.kind != Callee::Kind::kMethod || !context_.vocabulary.mutators.has(callee.name)) {
      return;
    }
    for (const Node* value : argument_values(node)) store(of(*callee.object), of(*value));
    return;
  }
  const Node& target = node.get("left");
  const Node* value = node.find("right");
  if (value == nullptr) return;
  if (target.is("subscript")) store(of(target.get("value")), of(*value));
  if (target.is("attribute")) {
    const Node& object = target.get("object");
    const Objects stored = of(*value);
    for (const Object& holder : of(flow_.is_receiver(object) ? target : object).direct) {
      if (holder.kind != ObjectKind::kTensor) changed_ |= contents_[uncarried(holder)].add(stored);
    }
  }
}

}  // namespace epweave
