#include "match/flow/effects.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "syntax/nodes.h"
#include "text/strings.h"

namespace epweave {
namespace {

using AccessKind = Access::Kind;

// How many calls deep the file's own functions are followed.
constexpr int kDeepestCall = 2;

bool is_external(const Object& object) { return object.kind == Object::Kind::kExternal; }

Object whole_state() { return {.kind = Object::Kind::kExternal, .name = "self"}; }

bool is_own_state(const Object& object) {
  return object.name == "self" || object.name.starts_with("self.");
}

// A call whose result is dropped must be there for its effect.
bool is_statement(const Node& call) {
  return with_parentheses(call).parent->is("expression_statement");
}

Objects globals_rebound_in(const Flow& flow) {
  Objects objects;
  for (const Node* statement : find_in_scope(flow.function().body(), {"global_statement"})) {
    for (const Node* name : statement->children) {
      if (!flow.is_local(name->text)) continue;  // Declared, and only read.
      objects.direct.insert(
          {.kind = Object::Kind::kExternal, .name = concat("global ", name->text)});
    }
  }
  return objects;
}

bool meet(const std::set<Object>& left, const std::set<Object>& right, const Aliases& aliases) {
  if (left.size() > right.size()) return meet(right, left, aliases);
  return std::ranges::any_of(left, [&](Object object) {
    if (object.name == "self") return std::ranges::any_of(right, is_own_state);
    if (is_own_state(object) && right.contains(whole_state())) return true;
    const bool is_private = aliases.is_private(object);
    object.carried = true;
    if (right.contains(object)) return true;
    object.carried = false;
    return right.contains(object) && !(is_private && aliases.is_private(object));
  });
}

bool has_external(const Objects& objects) {
  return std::ranges::any_of(objects.direct | std::views::reverse | std::views::take(1),
                             is_external) ||
         std::ranges::any_of(objects.through | std::views::reverse | std::views::take(1),
                             is_external);
}

}  // namespace

std::vector<Access> Effects::of(const Node& root, const std::vector<const Node*>& except,
                                const Node* expert_call) const {
  Accesses out;
  const std::unordered_set<const Node*> skipped(except.begin(), except.end());
  const auto excepted = [&](const Node& node) {
    const Node* outer = &node;
    while (outer != nullptr && !skipped.contains(outer)) outer = outer->parent;
    return outer != nullptr;
  };
  for (const Node* use : flow_.uses(root)) {
    if (!excepted(*use)) read(*use, out);
  }
  walk(root, [&](const Node& node) {
    if (excepted(node)) return false;
    if (node.is("call") && &node != expert_call && !aliases_.is_expert_call(node)) call(node, out);
    if (node.is({"assignment", "for_statement"})) assign(node.get("left"), out);
    if (node.is("delete_statement")) assign(*node.children.front(), out);
    if (node.is("augmented_assignment")) {
      const Node& target = node.get("left");
      assign(target, out);
      if (!target.is("subscript")) write(target, out);
      // The element of a list is changed in place too.
      if (target.is("subscript")) {
        out.push_back({AccessKind::kWrite, &target.get("value"), aliases_.of(target)});
      }
    }
    return true;
  });
  return out;
}

void Effects::read(const Node& node, Accesses& out) const {
  const bool own = flow_.is_receiver(node) && node.field == "object";
  const Node& value = own ? *node.parent : node;
  const AccessKind kind =
      reads_only_metadata(value) ? AccessKind::kReadMetadata : AccessKind::kRead;
  const bool called = call_of(value) != nullptr && !own && !flow_.is_local(node.text);
  if (!called) out.push_back({kind, &value, aliases_.deep(aliases_.of(value))});
  // A property runs code of its own.
  const auto method = context_.methods.find(own_attribute(value, flow_.function().receiver));
  if (method != context_.methods.end() && call_of(value) == nullptr) {
    call_defined(value, {Callee::Kind::kDefined, method->first, &node, method->second}, out);
  }
}

bool Effects::reads_only_metadata(const Node& node) const {
  const Vocabulary& known = context_.vocabulary;
  if (node.field == "object") {
    const std::string_view name = node.parent->get("attribute").text;
    return known.metadata.has(name) || known.like.has(name);
  }
  const Node* call = call_taking(node);
  return call != nullptr && arguments_of(*call).front() == &node &&
         callee_of(*call, flow_, context_).kind == Callee::Kind::kLibrary &&
         known.like.has(called_name(*call));
}

void Effects::write(const Node& node, Accesses& out, Access::Kind kind) const {
  out.push_back({kind, &node, aliases_.of(node)});
}

void Effects::write_arguments(const Node& node, Accesses& out) const {
  if (!node.is("call")) return;
  for (const Node* value : argument_values(node)) {
    out.push_back({AccessKind::kWrite, value, aliases_.deep(aliases_.of(*value))});
  }
}

void Effects::assign(const Node& target, Accesses& out) const {
  if (target.is("subscript")) {
    write(target.get("value"), out);
  } else if (target.is("attribute")) {
    const bool own = flow_.is_receiver(target.get("object"));
    write(own ? target : target.get("object"), out,
          own ? AccessKind::kWriteState : AccessKind::kWriteMetadata);
  } else if (is_sequence(target) || target.is("parenthesized_expression")) {
    for (const Node* part : target.children) assign(*part, out);
  }
}

void Effects::call(const Node& node, Accesses& out) const {
  const Callee callee = callee_of(node, flow_, context_);
  switch (callee.kind) {
    case Callee::Kind::kLibrary:
    case Callee::Kind::kMethod:
      call_by_name(node, callee, out);
      break;
    case Callee::Kind::kDefined:
      call_defined(node, callee, out);
      if (callee.object != nullptr) call_overrides(node, callee, out);
      break;
    case Callee::Kind::kSubmodule:
      write(*callee.object, out, AccessKind::kWriteState);
      if (is_statement(node)) write_arguments(node, out);
      break;
    case Callee::Kind::kUnknown:
      call_unknown(node, callee, out);
      if (context_.vocabulary.harmless.has(callee.name)) break;
      out.push_back({is_statement(node) ? AccessKind::kWriteState : AccessKind::kRead, &node,
                     hidden_state()});
      break;
  }
}

void Effects::call_by_name(const Node& node, const Callee& callee, Accesses& out) const {
  const Vocabulary& known = context_.vocabulary;
  const bool method = callee.kind == Callee::Kind::kMethod;
  const auto values = argument_values(node);
  const Node* subject = method || values.empty() ? callee.object : values.front();
  bool in_place = callee.name.ends_with('_') || (method && known.mutators.has(callee.name));
  bool has_output = false;
  for (const Node* argument : arguments_of(node)) {
    const std::string_view keyword =
        argument->is("keyword_argument") ? argument->get("name").text : "";
    in_place |= keyword == "inplace" && !argument->get("value").is("false");
    if (keyword == "out") {
      has_output = true;
      const Node& output = argument->get("value");
      out.push_back({AccessKind::kWriteMetadata, &output, aliases_.deep(aliases_.of(output))});
    }
  }
  if (in_place && subject != nullptr) {
    const bool reshapes = known.views.has(callee.name.substr(0, callee.name.size() - 1));
    const bool many = callee.name.starts_with("_foreach");
    out.push_back({reshapes ? AccessKind::kWriteMetadata : AccessKind::kWrite, subject,
                   many ? aliases_.deep(aliases_.of(*subject)) : aliases_.of(*subject)});
  } else if (has_output || known.harmless.has(callee.name)) {
    return;
  } else if (method && known.is_pure(callee.name)) {
    if (is_statement(node)) write(*subject, out);  // set.add and list.sort share tensors' names.
  } else if (method || is_statement(node)) {
    call_unknown(node, callee, out);
    if (!method) out.push_back({AccessKind::kWriteState, &node, library_settings()});
  }
}

void Effects::call_unknown(const Node& node, const Callee& callee, Accesses& out) const {
  if (callee.object != nullptr) {
    const Objects objects = aliases_.deep(aliases_.of(*callee.object));
    const bool only_state = std::ranges::all_of(
        objects.direct, [](const Object& object) { return object.name.starts_with("global "); });
    out.push_back(
        {only_state ? AccessKind::kWriteState : AccessKind::kWrite, callee.object, objects});
  }
  write_arguments(node, out);
}

void Effects::call_defined(const Node& node, const Callee& callee, Accesses& out) const {
  const Node& body = callee.function->body();
  FunctionInfo function = *callee.function;
  if (callee.object == nullptr) function.receiver = {};
  const Flow flow(function);
  Objects rebound = globals_rebound_in(flow);
  if (depth_ == kDeepestCall || !rebound.direct.empty() ||
      !find_in_scope(body, {"yield"}).empty()) {
    call_unknown(node, {Callee::Kind::kUnknown, callee.name, dotted_root(*node.children.front())},
                 out);
    const bool writes = !rebound.direct.empty() || is_statement(node);
    rebound.add(hidden_state());
    out.push_back({writes ? AccessKind::kWriteState : AccessKind::kRead, &node, rebound});
    return;
  }
  const Aliases aliases(flow, context_, nullptr, nullptr);
  bool writes_arguments = false;
  for (const Access& access : Effects(flow, context_, aliases, depth_ + 1).of(body, {}, nullptr)) {
    Access outside{access.kind, &node, {}};
    for (const auto member : {&Objects::direct, &Objects::through}) {
      for (const Object& object : access.objects.*member) {
        if (!is_external(object)) continue;
        const bool argument = !is_own_state(object) && !object.name.starts_with("global ");
        if (!argument) outside.objects.direct.insert(object);
        if (object.name == kAnyAttribute) outside.objects.direct.insert(whole_state());
        writes_arguments |= argument && access.writes();
      }
    }
    if (!outside.objects.direct.empty()) out.push_back(std::move(outside));
  }
  if (writes_arguments) write_arguments(node, out);
}

// A subclass in this file may replace the method, and inherit the loop. Its notes on `self` count.
// The rest of what it does is left to the check at run time, as for a subclass in another file.
void Effects::call_overrides(const Node& node, const Callee& callee, Accesses& out) const {
  const SourceIndex& index = context_.index;
  const Definition* own = flow_.function().definition;
  for (const Definition& other : index.definitions()) {
    if (other.name != callee.name || other.is_class || other.parent == nullptr ||
        !other.parent->is_class || other.parent == own->parent) {
      continue;
    }
    const auto lineage = index.lineage(*other.parent);
    if (std::ranges::find(lineage, own->parent) == lineage.end()) continue;
    const FunctionInfo& method = *index.class_info(*other.parent).method(callee.name);
    walk(method.body(), [&](const Node& part) {
      const std::string_view name = own_attribute(part, method.receiver);
      if (name.empty()) return true;
      const bool stores = part.field == "left" && part.parent->is("assignment");
      if (part.field == "left" && part.parent->is("augmented_assignment"))
        return false;  // A tally.
      const Object state{.kind = Object::Kind::kExternal, .name = concat("self.", name)};
      out.push_back(
          {stores ? AccessKind::kWriteState : AccessKind::kReadState, &node, {{state}, {}}});
      return false;
    });
  }
}

Objects library_settings() {
  return {.direct = {{.kind = Object::Kind::kExternal, .name = "global settings of torch"}},
          .through = {}};
}

Objects hidden_state() {
  return {.direct = {{.kind = Object::Kind::kExternal, .name = "global state of unseen code"}},
          .through = {}};
}

Overlap overlap(const Access& write, const Access& other, const Aliases& aliases) {
  if (other.kind == AccessKind::kReadState && write.kind != AccessKind::kWriteState) {
    return Overlap::kNone;
  }
  const auto grows = [](const Object& object) { return object.kind == Object::Kind::kContainer; };
  if (other.kind == AccessKind::kReadMetadata && write.kind == AccessKind::kWrite &&
      std::ranges::none_of(write.objects.direct, grows)) {
    return Overlap::kNone;
  }
  if (meet(write.objects.direct, other.objects.direct, aliases)) return Overlap::kLikely;
  if (write.kind == AccessKind::kWriteState) return Overlap::kNone;
  const Objects& written = write.objects;
  const Objects& touched = other.objects;
  const bool may_meet = (has_external(written) && has_external(touched)) ||
                        meet(written.direct, touched.through, aliases) ||
                        meet(written.through, touched.direct, aliases) ||
                        meet(written.through, touched.through, aliases);
  return may_meet ? Overlap::kUnknown : Overlap::kNone;
}

}  // namespace epweave
