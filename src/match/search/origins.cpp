#include "match/search/origins.h"

#include <algorithm>

#include "syntax/nodes.h"
#include "text/strings.h"

namespace epweave {
namespace {

constexpr int kDeepest = 3;
constexpr std::size_t kMostValues = 64;

const Node& function_around(const Node& node) {
  const Node* outer = &node;
  while (!opens_scope(*outer)) outer = outer->parent;
  return *outer;
}

// `holder.append(...)`, `holder[key] = ...` and their like.
bool is_filled(const Node& holder) {
  const Node& user = *holder.parent;
  if (holder.field == "value" && user.is("subscript")) return user.field == "left";
  if (holder.field == "left") return user.is("augmented_assignment");
  return holder.field == "object" && call_of(user) != nullptr &&
         is_one_of(user.get("attribute").text,
                   {"append", "extend", "insert", "update", "add_module"});
}

}  // namespace

const std::string& Origins::constructor(std::string_view attribute) const {
  const auto [known, is_new] = constructors_.try_emplace(std::string(attribute));
  if (!is_new) return known->second;
  for (const Node* value : values_of(attribute))
    known->second += concat(value->span.of(context_.index.masked()), '\n');
  return known->second;
}

std::string Origins::loops(std::string_view attribute) const {
  std::string text;
  const auto add = [&](const Node& loop) {
    text += concat(loop.get("right").span.of(context_.index.masked()), '\n');
  };
  const auto add_fillers = [&](const Node& root, const auto& is_holder) {
    walk(root, [&](const Node& node) {
      if (!is_holder(node) || !is_filled(node)) return true;
      for (const Node* outer = &node; outer != &root; outer = outer->parent) {
        if (outer->is("for_statement")) add(*outer);
      }
      return true;
    });
  };
  std::vector<const Node*> values = values_of(attribute);
  for (std::size_t i = 0, count = values.size(); i < count; ++i) {
    if (!values[i]->is("call")) continue;
    for (const Node* members : argument_values(*values[i])) follow(*members, 1, values);
  }
  for (const Node* value : values) {
    for (const Node* clause : value->children) {
      if (clause->is("for_in_clause")) add(*clause);
    }
    if (value->is("identifier")) {
      add_fillers(function_around(*value),
                  [&](const Node& node) { return is_variable(node) && node.text == value->text; });
    }
  }
  for (const auto& entry : context_.methods) {
    add_fillers(entry.second->body(), [&](const Node& node) {
      return own_attribute(node, entry.second->receiver) == attribute;
    });
  }
  return text;
}

std::vector<const Node*> Origins::values_of(std::string_view attribute) const {
  std::vector<const Node*> found;
  const auto assigned = context_.attributes.find(attribute);
  if (assigned != context_.attributes.end()) {
    for (const Node* value : assigned->second) follow(*value, 0, found);
  }
  const auto constructor = context_.methods.find("__init__");
  if (attribute.empty() || constructor == context_.methods.end()) return found;
  // `self.a, self.b = ...`
  for (const Node* assignment : find_in_scope(constructor->second->body(), {"assignment"})) {
    const Node& targets = assignment->get("left");
    for (std::size_t at = 0; is_sequence(targets) && at < targets.children.size(); ++at) {
      if (own_attribute(*targets.children[at], constructor->second->receiver) != attribute)
        continue;
      std::vector<const Node*> tuples;
      follow(assignment->get("right"), 0, tuples);
      for (const Node* tuple : tuples) {
        if (is_sequence(*tuple) && tuple->children.size() == targets.children.size())
          follow(*tuple->children[at], 1, found);
      }
    }
  }
  return found;
}

void Origins::follow(const Node& value, int depth, std::vector<const Node*>& found) const {
  found.push_back(&value);
  if (depth == kDeepest || found.size() > kMostValues) return;
  for (const Node* result : results_of(unparenthesized(value))) follow(*result, depth + 1, found);
}

// What a variable is assigned, or what a function or method of the file returns.
std::vector<const Node*> Origins::results_of(const Node& value) const {
  std::vector<const Node*> results;
  if (value.is("identifier")) {
    for (const Node* assignment :
         find_in_scope(function_around(value).get("body"), {"assignment"})) {
      if (assignment->get("left").text == value.text && assignment->find("right") != nullptr)
        results.push_back(&assignment->get("right"));
    }
  }
  if (!value.is("call")) return results;
  const Node& callee = value.get("function");
  const FunctionInfo* factory = nullptr;
  if (const Definition* defined = context_.index.module_function_named(callee.text)) {
    factory = &context_.index.function_info(*defined);
  } else if (const auto method = context_.methods.find(own_attribute(callee, "self"));
             method != context_.methods.end()) {
    factory = method->second;
  }
  if (factory == nullptr) return results;
  for (const Node* exit : find_in_scope(factory->body(), {"return_statement"}))
    results.insert(results.end(), exit->children.begin(), exit->children.end());
  return results;
}

}  // namespace epweave
