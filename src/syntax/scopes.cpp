#include "syntax/scopes.h"

#include <algorithm>
#include <map>

#include "syntax/nodes.h"

namespace epweave {
namespace {

using Scopes = std::map<const Node*, Scope>;

const Node* name_of_parameter(const Node& parameter) {
  return find_node(parameter, [](const Node& part) { return part.is("identifier"); });
}

bool is_capture_pattern(const Node& node) {
  return node.is("dotted_name") && node.children.size() == 1 &&
         node.parent->is({"case_pattern", "keyword_pattern", "union_pattern"});
}

// Defaults, annotations and a comprehension's first iterable are evaluated outside.
bool is_inside(const Node& name, const Node& scope) {
  if (is_comprehension(scope)) return !scope.children[1]->get("right").contains(name);
  if (!scope.is({"function_definition", "lambda"})) return false;
  const Node* parameters = scope.find("parameters");
  return scope.get("body").contains(name) ||
         (parameters != nullptr && std::ranges::any_of(parameters->children, [&](auto* parameter) {
            return name_of_parameter(*parameter) == &name;
          }));
}

const Node* binder_of(const Node& name, Scopes& scopes) {
  for (const Node* outer = name.parent; outer != nullptr; outer = outer->parent) {
    if (is_inside(name, *outer) && scopes.try_emplace(outer, *outer).first->second.binds(name.text))
      return outer;
  }
  return nullptr;
}

}  // namespace

Scope::Scope(const Node& node) {
  if (is_comprehension(node)) {
    for (const Node* clause : node.children) {
      if (clause->is("for_in_clause")) bind(clause->get("left"));
    }
    return;
  }
  if (const Node* parameters = node.find("parameters")) {
    for (const Node* parameter : parameters->children) {
      if (const Node* name = name_of_parameter(*parameter)) bind(*name);
    }
  }
  walk(node.get("body"), [&](const Node& part) {
    collect(part);
    return !opens_scope(part);
  });
}

void Scope::bind(const Node& target) {
  if (target.is("identifier")) bound_.insert(target.text);
  if (target.is({"attribute", "subscript"})) return;
  for (const Node* part : target.children) bind(*part);
}

void Scope::collect(const Node& node) {
  if (node.is({"assignment", "augmented_assignment", "for_statement"})) {
    bind(node.get("left"));
  } else if (node.is({"named_expression", "function_definition", "class_definition"})) {
    bind(node.get("name"));
  } else if (node.is({"as_pattern_target", "delete_statement"}) || is_capture_pattern(node)) {
    bind(node);
  } else if (node.is({"global_statement", "nonlocal_statement"})) {
    for (const Node* name : node.children) shared_.insert(name->text);
  } else if (node.field == "name" &&
             node.parent->is({"import_statement", "import_from_statement"})) {
    bind(node.is("aliased_import") ? node.get("alias") : *node.children.front());
  }
}

const Node* scope_binding(const Node& name) {
  Scopes scopes;
  return binder_of(name, scopes);
}

std::set<std::string_view> free_names(const Node& root) {
  Scopes scopes;
  std::set<std::string_view> names;
  walk(root, [&](const Node& node) {
    if (is_variable(node) && binder_of(node, scopes) == nullptr) names.insert(node.text);
    return true;
  });
  return names;
}

}  // namespace epweave
