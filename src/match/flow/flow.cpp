#include "match/flow/flow.h"

#include <algorithm>
#include <ranges>

#include "contract/error.h"
#include "syntax/bounds.h"
#include "syntax/nodes.h"
#include "text/strings.h"

namespace epweave {
namespace {

using BindingKind = Binding::Kind;

bool is_comprehension_variable(const Binding& binding) {
  return binding.owner->is("for_in_clause");
}

// Whether the binding has happened whenever control runs off the end of `node`.
bool surely_binds(const Node& node, const std::vector<const Binding*>& candidates) {
  if (node.is("block")) {
    return always_exits(node) || std::ranges::any_of(node.children, [&](const Node* statement) {
             return surely_binds(*statement, candidates);
           });
  }
  if (node.is({"with_statement", "else_clause"})) return surely_binds(node.get("body"), candidates);
  if (node.is("elif_clause")) return surely_binds(node.get("consequence"), candidates);
  if (node.is("if_statement")) {
    return node.children.back()->is("else_clause") &&
           std::ranges::all_of(node.children, [&](const Node* part) {
             return part->field == "condition" || surely_binds(*part, candidates);
           });
  }
  if (!node.is("expression_statement")) return false;
  auto inside = std::ranges::lower_bound(candidates, node.span.begin, {},
                                         [](const Binding* b) { return b->target->span.begin; });
  for (; inside != candidates.end() && node.contains(*(*inside)->target); ++inside) {
    if ((*inside)->owner->is({"assignment", "augmented_assignment"})) return true;
  }
  return false;
}

// Whether a binding in a compound statement, earlier than its part `child`, can run before it.
bool precedes_in_statement(const Binding& binding, const Node& child) {
  const Node& parent = *child.parent;
  if (!parent.is({"if_statement", "match_statement"})) return true;
  return &statement_of(*binding.target) == &parent;  // In a condition, not in another branch.
}

}  // namespace

Flow::Flow(const FunctionInfo& function) : function_(function) {
  for (const Parameter& parameter : function.parameters) {
    bind({.kind = BindingKind::kParameter, .pattern = parameter.name, .owner = parameter.node},
         *parameter.name);
  }
  walk(function.body(), [&](const Node& node) {
    collect(node);
    return !opens_scope(node);
  });
  if (bindings_.size() > limits::kAnalysedBindings) {
    throw Refusal(
        codes::kLimit, function.node->span.begin,
        concat('`', function.name, "` has more than ", limits::kAnalysedBindings, " assignments"));
  }
  for (auto& [name, list] : by_name_) {
    std::ranges::sort(list, {}, [](const Binding* binding) { return binding->target->span.begin; });
  }
}

void Flow::collect(const Node& node) {
  const auto add = [&](BindingKind kind, const Node& pattern, const Node* value) {
    bind({.kind = kind, .pattern = &pattern, .value = value, .owner = &node}, pattern);
  };
  if (node.is("assignment")) {
    const Node* value = node.find("right");
    while (value != nullptr && value->is("assignment")) value = value->find("right");
    if (value != nullptr) add(BindingKind::kAssign, node.get("left"), value);
  } else if (node.is("augmented_assignment")) {
    add(BindingKind::kAugment, node.get("left"), &node.get("right"));
  } else if (node.is({"for_statement", "for_in_clause"})) {
    add(BindingKind::kIterate, node.get("left"), &node.get("right"));
  } else if (node.is("named_expression")) {
    add(BindingKind::kAssign, node.get("name"), &node.get("value"));
  } else if (node.is("as_pattern_target")) {
    for (const Node* child : node.children) {
      add(BindingKind::kOther, *child, node.parent->children.front());
    }
  } else if (node.is({"function_definition", "class_definition"})) {
    add(BindingKind::kOther, node.get("name"), &node);
  } else if (node.is("delete_statement")) {
    add(BindingKind::kDelete, *node.children.front(), nullptr);
  } else if (node.is({"import_statement", "import_from_statement"}) ||
             (node.is("case_pattern") && node.parent->is("case_clause"))) {
    collect_names(node);
  }
}

// Imports and case patterns: any plain name in them may be bound.
void Flow::collect_names(const Node& node) {
  const Node* subject = nullptr;
  if (node.is("case_pattern")) subject = &node.parent->parent->parent->get("subject");
  walk(node, [&](const Node& part) {
    if (part.is("identifier")) {
      bind({.kind = BindingKind::kOther, .pattern = &node, .value = subject, .owner = &node}, part);
    }
    return !part.is("dotted_name") || part.children.size() == 1;
  });
}

void Flow::bind(Binding binding, const Node& target) {
  if (target.is("identifier")) {
    binding.target = &target;
    by_name_[target.text].push_back(&bindings_.emplace_back(binding));
    if (binding.kind != BindingKind::kAugment) pure_targets_.insert(&target);
  } else if (is_sequence(target) || target.is("parenthesized_expression")) {
    for (const Node* part : target.children) bind(binding, *part);
  }
}

bool Flow::is_receiver(const Node& node) const {
  return node.is("identifier") && node.text == function_.receiver;
}

std::vector<const Node*> Flow::uses(const Node& root) const {
  std::vector<const Node*> found;
  walk(root, [&](const Node& node) {
    if (is_variable(node) && !pure_targets_.contains(&node)) found.push_back(&node);
    return true;
  });
  return found;
}

const std::vector<const Node*>& Flow::uses_of(std::string_view name) const {
  if (uses_by_name_.empty()) {
    for (const Node* use : uses(function_.body())) uses_by_name_[use->text].push_back(use);
  }
  return uses_by_name_[name];
}

const std::vector<const Node*>& Flow::all(std::string_view type) const {
  const auto [found, is_new] = by_type_.try_emplace(type);
  if (is_new) found->second = find_in_scope(function_.body(), {type});
  return found->second;
}

const Reaching& Flow::reaching(const Node& use) const {
  const auto known = cache_.find(&use);
  if (known != cache_.end()) return known->second;
  return cache_.emplace(&use, reaching(use.text, use)).first->second;
}

Reaching Flow::reaching(std::string_view name, const Node& place) const {
  Reaching found;
  const auto named = by_name_.find(name);
  if (named == by_name_.end()) return found;
  const Bindings& candidates = named->second;
  bool settled = false;
  for (const Node* child = &place; !settled && child != &function_.body(); child = child->parent) {
    settled = look_in_parent(*child, candidates, found);
  }
  if (!settled) {
    const bool parameter = candidates.front()->kind == BindingKind::kParameter;
    if (parameter) found.bindings.push_back({candidates.front()});
    found.maybe_unbound = !parameter;
  }
  found.maybe_unbound |= std::ranges::any_of(
      found.bindings, [](Reach reach) { return reach.binding->kind == BindingKind::kDelete; });
  return found;
}

bool Flow::look_in_parent(const Node& child, const Bindings& candidates, Reaching& found) {
  const Node& parent = *child.parent;
  const auto add_all = [&](const Node* around, const auto& wanted) {
    for (const Binding* binding : candidates) {
      if (!is_comprehension_variable(*binding) && wanted(*binding)) {
        found.bindings.push_back({binding, around});
      }
    }
  };
  const auto add_own = [&](const auto& owns) {
    const auto own = std::ranges::find_if(candidates, owns);
    if (own != candidates.end()) found.bindings.push_back({*own});
    return own != candidates.end();
  };

  if (opens_scope(parent)) {  // A closure sees whatever the variable holds when it is called.
    add_all(nullptr, [](const Binding&) { return true; });
    return false;
  }
  if (parent.is("block") && !parent.parent->is("match_statement")) {
    const Node* checked = nullptr;
    for (const Binding* binding : candidates | std::views::reverse) {
      const Node& target = *binding->target;
      if (target.span.begin >= child.span.begin || is_comprehension_variable(*binding)) continue;
      if (!parent.contains(target)) break;
      const Node* statement = &target;
      while (statement->parent != &parent) statement = statement->parent;
      if (statement != checked && checked != nullptr && surely_binds(*checked, candidates)) break;
      checked = statement;
      found.bindings.push_back({binding});
    }
    return checked != nullptr && surely_binds(*checked, candidates);
  }
  if (is_comprehension(parent) && add_own([&](const Binding* binding) {
        return binding->owner->parent == &parent && is_comprehension_variable(*binding) &&
               (child.field == "body" || binding->owner->span.end <= child.span.begin);
      })) {
    return true;
  }
  const auto in_parent = [&](const Binding& binding) { return parent.contains(*binding.target); };
  if (is_loop(parent) && child.field != "right") {
    if (child.field == "body" && add_own([&](const Binding* b) { return b->owner == &parent; })) {
      return true;
    }
    add_all(&parent, in_parent);
    return false;
  }
  // Assignments bind after their right side has run; everything else binds as it is passed.
  add_all(nullptr, [&](const Binding& binding) {
    return in_parent(binding) && binding.target->span.end <= child.span.begin &&
           binding.owner != &parent && !parent.is("block") && precedes_in_statement(binding, child);
  });
  return false;
}

}  // namespace epweave
