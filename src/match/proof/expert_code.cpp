#include "match/proof/expert_code.h"

#include <algorithm>
#include <set>

#include "syntax/nodes.h"
#include "syntax/scopes.h"
#include "text/strings.h"

namespace epweave {
namespace {

using Nodes = std::vector<const Node*>;

bool within_any(const Nodes& parts, const Node& node) {
  return std::ranges::any_of(parts, [&](const Node* part) { return part->contains(node); });
}

bool holds_any(const Node& outer, const Nodes& nodes) {
  return std::ranges::any_of(nodes, [&](const Node* node) { return outer.contains(*node); });
}

const Node& common_ancestor(const Nodes& nodes) {
  const Node* outer = nodes.front();
  for (const Node* node : nodes) {
    while (!outer->contains(*node)) outer = outer->parent;
  }
  return *outer;
}

bool is_value(const Node& node) {
  return node.is({"identifier", "attribute", "subscript", "call", "binary_operator",
                  "unary_operator", "comparison_operator", "conditional_expression",
                  "parenthesized_expression"});
}

// The assignment to plain names that a statement is, or null.
const Node* plain_assignment(const Node& statement) {
  if (!statement.is("expression_statement")) return nullptr;
  const Node& inner = *statement.children.front();
  if (!inner.is({"assignment", "augmented_assignment"}) || inner.find("right") == nullptr ||
      inner.get("right").is("assignment")) {
    return nullptr;
  }
  const auto stores = [](const Node& node) { return node.is({"subscript", "attribute"}); };
  return find_node(inner.get("left"), stores) == nullptr ? &inner : nullptr;
}

ExpertCode spans_of(const CodeExtent& extent) {
  ExpertCode code;
  for (const Node* statement : extent.statements) code.statements.push_back(statement->span);
  if (extent.result != nullptr) code.result = extent.result->span;
  code.variable = extent.variable;
  return code;
}

// Whether a function around the method's class binds the name.
bool is_captured(std::string_view name, const FunctionInfo& method, const SourceIndex& index) {
  for (const Definition* outer = method.definition->parent; outer != nullptr;
       outer = outer->parent) {
    if (!outer->is_class && Scope(*index.function_info(*outer).node).binds(name)) return true;
  }
  return false;
}

// The function is defined at the top of the wrapper, and its owner makes it without a closure. So
// each name must be a parameter, a variable that the code itself assigns, or a global.
bool names_resolve_alike(const CodeExtent& extent, const ExpertCode& code, const Flow& flow,
                         const ClassContext& context) {
  const Nodes parts = extent.parts();
  const FunctionInfo& method = flow.function();
  const Node* home = parts.front()->parent;
  while (!opens_scope(*home)) home = home->parent;
  if (home != method.node) return false;
  const Scope scope(*method.node);
  const auto is_input = [&](const Node& node) {
    return std::ranges::any_of(code.inputs, [&](const ExpertCode::Input& input) {
      return std::ranges::find(input.uses, node.span) != input.uses.end() ||
             (node.is("identifier") && input.name == node.text);
    });
  };
  const auto is_assigned = [&](const Node& name) {
    return std::ranges::any_of(flow.bindings(), [&](const Binding& binding) {
      return binding.target->text == name.text && within_any(parts, *binding.target);
    });
  };
  // A module or function that the method imports or defines cannot be sent.
  const auto is_code = [&](const Node& name) {
    return std::ranges::any_of(flow.reaching(name).bindings, [](Reach reach) {
      return reach.binding->owner->is(
          {"import_statement", "import_from_statement", "function_definition", "class_definition"});
    });
  };
  bool alike = true;
  for (const Node* part : parts) {
    walk(*part, [&](const Node& node) {
      if (is_variable(node) && (scope.shares(node.text) || is_code(node))) alike = false;
      if (is_input(node)) return false;
      if (!is_variable(node) || flow.is_receiver(node)) return true;
      const Node* binder = scope_binding(node);
      if (binder == nullptr) {
        alike &= !is_captured(node.text, method, context.index);
      } else {
        alike &= binder == method.node ? is_assigned(node) : within_any(parts, *binder);
      }
      return true;
    });
  }
  return alike;
}

class ExtentFinder {
 public:
  ExtentFinder(const Nodes& weights, const Flow& flow, const ClassContext& context)
      : weights_(weights),
        flow_(flow),
        context_(context),
        uses_(flow.uses(flow.function().body())) {}

  [[nodiscard]] std::optional<CodeExtent> run(bool may_end_in_variable) const {
    const Node& outer = common_ancestor(weights_);
    const Node& block = outer.is("block") ? outer : *statement_of(outer).parent;
    Nodes range;
    for (const Node* statement : block.children) {
      if (range.empty() && !holds_any(*statement, weights_)) continue;
      const bool has_all = std::ranges::all_of(
          weights_, [&](const Node* weight) { return weight->span.end <= statement->span.end; });
      if (const Node* result = has_all ? result_in(*statement, range) : nullptr) {
        return CodeExtent{range, result, {}};
      }
      range.push_back(statement);
      if (!has_all || !may_end_in_variable) continue;
      const Nodes later = later_uses(range);
      if (!later.empty() && std::ranges::all_of(later, [&](const Node* use) {
            return use->text == later.front()->text && !is_weight(*use);
          })) {
        return CodeExtent{range, nullptr, later.front()->text};
      }
    }
    return std::nullopt;
  }

 private:
  // Of the variables that `range` assigns, outside it or in its next pass.
  [[nodiscard]] Nodes later_uses(const Nodes& range) const {
    Nodes found;
    for (const Node* use : uses_) {
      if (std::ranges::any_of(flow_.reaching(*use).bindings, [&](Reach reach) {
            const bool comes_around = reach.around != nullptr && !within_any(range, *reach.around);
            return within_any(range, *reach.binding->target) &&
                   (comes_around || !within_any(range, *use));
          })) {
        found.push_back(use);
      }
    }
    return found;
  }

  [[nodiscard]] const Node* result_in(const Node& statement, const Nodes& before) const {
    if (!statement.is({"expression_statement", "return_statement"})) return nullptr;
    Nodes needed = later_uses(before);
    if (!std::ranges::all_of(needed, [&](auto* use) { return statement.contains(*use); }))
      return nullptr;
    for (const Node* weight : weights_) {
      if (statement.contains(*weight)) needed.push_back(weight);
    }
    if (needed.empty()) return nullptr;
    const Node* result = &common_ancestor(needed);
    while (result != &statement &&
           (!is_value(*result) || is_weight(*result) || call_of(*result) != nullptr)) {
      result = result->parent;
    }
    const Node* stored = statement.children.empty() ? nullptr : statement.children[0]->find("left");
    const bool is_target =
        statement.children[0]->type.ends_with("assignment") && stored->contains(*result);
    return result == &statement || is_target ? nullptr : result;
  }

  // Whether the value is still the weights: picked from, viewed or cast, and not applied.
  [[nodiscard]] bool is_weight(const Node& value, int depth = 0) const {
    constexpr int kLongestChain = 32;
    const Node& node = unparenthesized(value);
    const auto is = [&](const Node* inner) {
      return inner != nullptr && depth < kLongestChain && is_weight(*inner, depth + 1);
    };
    if (std::ranges::find(weights_, &node) != weights_.end()) return true;
    if (node.is("identifier")) {
      return std::ranges::any_of(flow_.reaching(node).bindings, [&](Reach reach) {
        return reach.around == nullptr && reach.binding->kind == Binding::Kind::kAssign &&
               is(reach.binding->value);
      });
    }
    if (node.is({"attribute", "subscript"})) return is(node.children.front());
    if (node.is("conditional_expression") || is_sequence(node))
      return std::ranges::any_of(node.children, is);
    if (!node.is("call")) return false;
    const std::string_view name = called_name(node);
    if (!context_.vocabulary.views.has(name) &&
        !is_one_of(name, {"index_select", "gather", "take_along_dim", "clone"})) {
      return false;
    }
    const auto values = argument_values(node);
    const bool is_method = callee_of(node, flow_, context_).kind != Callee::Kind::kLibrary;
    return is_method ? is(&node.get("function")) : !values.empty() && is(values.front());
  }

  const Nodes& weights_;
  const Flow& flow_;
  const ClassContext& context_;
  Nodes uses_;
};

// Splits the code into what needs the members, and what the sender can work out first.
class InputFinder {
 public:
  InputFinder(const CodeExtent& extent, const Nodes& members, const Flow& flow,
              const ClassContext& context)
      : extent_(extent), members_(members), flow_(flow), context_(context) {}

  std::optional<MemberCode> run() {
    for (const Node* statement : extent_.statements) {
      const Node* assignment = plain_assignment(*statement);
      if (assignment == nullptr) return std::nullopt;
      // `total += ...` would change the sender's tensor.
      if (assignment->is("augmented_assignment") && !is_own(assignment->get("left")))
        return std::nullopt;
      visit(assignment->get("right"));
    }
    visit(*extent_.result);
    if (!possible_) return std::nullopt;
    MemberCode found{spans_of(extent_), {}};
    std::set<std::string> taken = names_left_in_code();
    Nodes firsts;
    for (const Node* input : inputs_) {
      const auto same = std::ranges::find(firsts, input->text, &Node::text);
      if (same != firsts.end()) {
        found.code.inputs[same - firsts.begin()].uses.push_back(input->span);
        continue;
      }
      firsts.push_back(input);
      std::string name = name_for(*input);
      // A variable is read before the code rebinds it, so it can keep its name.
      while (!input->is("identifier") && !taken.insert(name).second) name += '_';
      found.code.inputs.push_back({std::move(name), {input->span}});
      if (!holds_any(*input, members_)) found.operands.push_back(input);
    }
    if (!names_resolve_alike(extent_, found.code, flow_, context_)) return std::nullopt;
    return found;
  }

 private:
  [[nodiscard]] bool is_own(const Node& use) const {
    return std::ranges::any_of(flow_.reaching(use).bindings, [&](Reach reach) {
      return reach.around == nullptr && within_any(extent_.statements, *reach.binding->target);
    });
  }

  [[nodiscard]] bool uses_own(const Node& node) const {
    return std::ranges::any_of(flow_.uses(node), [&](const Node* use) { return is_own(*use); });
  }

  [[nodiscard]] bool is_member(const Node& node) const {
    return std::ranges::find(members_, &unparenthesized(node)) != members_.end();
  }

  [[nodiscard]] bool is_input(const Node& node) const {
    if (!is_value(node) || uses_own(node)) return false;
    if (is_member(node)) return true;
    if (node.is("conditional_expression") && is_member(*node.children.front()) &&
        node.children.back()->is("none")) {
      return true;
    }
    const Node* root = dotted_root(node);
    const bool is_method = call_of(node) != nullptr && node.is("attribute") &&
                           (root == nullptr || !flow_.is_receiver(*root));
    return !is_method && !holds_any(node, members_) &&
           std::ranges::any_of(flow_.uses(node),
                               [&](const Node* use) { return flow_.is_local(use->text); });
  }

  void visit(const Node& node) {
    if (is_input(node)) {
      possible_ &= !flow_.is_receiver(node) &&
                   !context_.methods.contains(own_attribute(node, flow_.function().receiver));
      inputs_.push_back(&node);
      return;
    }
    // Inputs are evaluated first, and once.
    possible_ &= !opens_scope(node) && !is_comprehension(node) && !is_member(node) &&
                 !node.is({"conditional_expression", "boolean_operator", "named_expression"}) &&
                 !(node.is("call") && called_name(node) == "super");
    for (const Node* child : node.children) {
      if (!child->is("identifier") || is_variable(*child)) visit(*child);
    }
  }

  [[nodiscard]] std::set<std::string> names_left_in_code() const {
    std::set<std::string> names;
    for (const Node* part : extent_.parts()) {
      walk(*part, [&](const Node& node) {
        if (is_variable(node)) names.emplace(node.text);
        return std::ranges::find(inputs_, &node) == inputs_.end();
      });
    }
    return names;
  }

  // `rows` for `rows[mask]`, and `up` for `self.up[i]`.
  [[nodiscard]] std::string name_for(const Node& input) const {
    for (const Node* use : flow_.uses(input)) {
      if (!flow_.is_local(use->text)) continue;
      if (!flow_.is_receiver(*use)) return std::string(use->text);
      return use->field == "object" ? std::string(use->parent->get("attribute").text) : "expert";
    }
    return "value";
  }

  const CodeExtent& extent_;
  const Nodes& members_;
  const Flow& flow_;
  const ClassContext& context_;
  Nodes inputs_;
  bool possible_ = true;
};

// A size of this rank's batch, which is wrong for the rows that its experts get.
bool is_batch_size(const Node& use, const Flow& flow) {
  return std::ranges::any_of(flow.reaching(use).bindings, [](Reach reach) {
    const Node* value = reach.binding->value;
    if (value == nullptr) return false;
    while (value->is({"subscript", "binary_operator"})) value = value->children.front();
    return value->is("call") ? is_one_of(called_name(*value), {"size", "len", "numel"})
                             : value->is("attribute") && value->get("attribute").text == "shape";
  });
}

}  // namespace

std::vector<const Node*> CodeExtent::parts() const {
  Nodes all = statements;
  if (result != nullptr) all.push_back(result);
  return all;
}

std::optional<CodeExtent> extent_around(const Nodes& weights, const Flow& flow,
                                        const ClassContext& context, bool may_end_in_variable) {
  return ExtentFinder(weights, flow, context).run(may_end_in_variable);
}

std::optional<MemberCode> code_of_members(const CodeExtent& extent, const Nodes& members,
                                          const Flow& flow, const ClassContext& context) {
  return InputFinder(extent, members, flow, context).run();
}

std::optional<ExpertCode> code_of_stacks(const CodeExtent& extent, const Flow& flow,
                                         const ClassContext& context) {
  const Nodes parts = extent.parts();
  const auto leaves = [](const Node& node) {
    const bool stores =
        node.field == "left" && node.parent->type.ends_with("assignment") && node.is("attribute");
    return stores || opens_scope(node) || (node.is("call") && called_name(node) == "super") ||
           node.is({"return_statement", "break_statement", "continue_statement"});
  };
  ExpertCode code = spans_of(extent);
  for (const Node* part : parts) {
    if (find_node(*part, leaves) != nullptr) return std::nullopt;
    for (const Node* use : flow.uses(*part)) {
      const bool is_input = !flow.is_receiver(*use) &&
                            std::ranges::any_of(flow.reaching(*use).bindings, [&](Reach reach) {
                              return !within_any(parts, *reach.binding->target);
                            });
      if (!is_input) continue;
      if (flow.reaching(*use).maybe_unbound || is_batch_size(*use, flow)) return std::nullopt;
      if (std::ranges::find(code.inputs, use->text, &ExpertCode::Input::name) == code.inputs.end())
        code.inputs.push_back({std::string(use->text), {use->span}});
    }
  }
  if (!names_resolve_alike(extent, code, flow, context)) return std::nullopt;
  return code;
}

}  // namespace epweave
