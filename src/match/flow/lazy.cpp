#include "match/flow/lazy.h"

#include <set>

#include "syntax/nodes.h"

namespace epweave {
namespace {

bool is_used_up(const Node& call, const Vocabulary& known) {
  const std::string_view name = called_name(call);
  return known.fresh.has(name) || known.like.has(name) || known.scalars.has(name) ||
         is_one_of(name, {"list", "tuple", "set", "dict", "sorted", "min", "max"});
}

// The name at the root of `a[i].b`, or null.
const Node* root_name(const Node& node) {
  const Node* root = &unparenthesized(node);
  while (root->is({"attribute", "subscript"})) root = &unparenthesized(*root->children.front());
  return root->is("identifier") ? root : nullptr;
}

// The variables that the loop's body binds, or visibly changes in place.
std::set<std::string_view> changed_in(const Node& body, const Flow& flow, const Vocabulary& known) {
  std::set<std::string_view> names;
  for (const Binding& binding : flow.bindings()) {
    if (body.contains(*binding.target) && !binding.owner->is("for_in_clause")) {
      names.insert(binding.target->text);
    }
  }
  for (const Node* node : find_in_scope(body, {"assignment", "augmented_assignment", "call"})) {
    const std::string_view method = node->is("call") ? called_name(*node) : "";
    if (node->is("call") && !method.ends_with('_') && !known.mutators.has(method)) continue;
    const Node* root = root_name(*node->children.front());
    if (root != nullptr && flow.is_local(root->text) && !flow.is_receiver(*root)) {
      names.insert(root->text);
    }
  }
  return names;
}

bool binds_own(const Node& reader, std::string_view name) {
  return find_node(reader, [&](const Node& node) {
           const bool declares = node.is({"parameters", "lambda_parameters"}) ||
                                 (node.field == "left" && node.parent->is("for_in_clause"));
           return declares && find_node(node, [&](const Node& part) {
                                return part.is("identifier") && part.text == name;
                              }) != nullptr;
         }) != nullptr;
}

const Node* changed_variable(const Node& reader, const std::set<std::string_view>& changed,
                             const Flow& flow) {
  // A generator evaluates its first iterable at once.
  const Node* at_once =
      reader.is("generator_expression") ? &reader.children[1]->get("right") : nullptr;
  for (const Node* use : flow.uses(reader)) {
    const bool later = at_once == nullptr || !at_once->contains(*use);
    if (later && changed.contains(use->text) && !binds_own(reader, use->text)) return use;
  }
  return nullptr;
}

}  // namespace

LazyRead lazy_read_in(const Node& loop, const Flow& flow, const ClassContext& context) {
  if (flow.all("generator_expression").empty() && flow.all("lambda").empty() &&
      flow.all("function_definition").empty()) {
    return {};
  }
  const Node& body = loop.get("body");
  const Vocabulary& known = context.vocabulary;
  const auto changed = changed_in(body, flow, known);
  std::set<const Node*> seen;
  std::vector<const Node*> pending{&loop};
  LazyRead found;
  while (!pending.empty() && found.reader == nullptr) {
    const Node& value = *pending.back();
    pending.pop_back();
    walk(value, [&](const Node& node) {
      // Arithmetic, and what takes all its items at once, hand no generator on.
      const bool spent = node.is({"binary_operator", "list_comprehension"}) ||
                         (node.is("call") && is_used_up(node, known));
      if (found.reader != nullptr || (spent && !body.contains(node))) return false;
      if ((node.is("generator_expression") || opens_scope(node)) && !body.contains(node)) {
        if (const Node* variable = changed_variable(node, changed, flow)) found = {&node, variable};
      }
      if (!is_variable(node) || !flow.is_local(node.text)) return true;
      for (const Reach reach : flow.reaching(node).bindings) {
        const Node* source = reach.binding->value;
        if (source != nullptr && !loop.contains(*source) && !source->is("binary_operator") &&
            seen.insert(source).second) {
          pending.push_back(source);
        }
      }
      return true;
    });
  }
  return found;
}

}  // namespace epweave
