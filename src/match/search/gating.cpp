#include "match/search/gating.h"

#include <algorithm>
#include <map>
#include <set>

#include "match/proof/expert_calls.h"
#include "syntax/nodes.h"
#include "text/strings.h"

namespace epweave {
namespace {

using Variables = std::set<std::string_view>;
using Source = std::function<bool(const Node&)>;

// The variables of one method that are computed from some source.
class Derived {
 public:
  // What a submodule makes of such a value counts only if `through_modules`.
  Derived(const Flow& flow, const ClassContext& context, Source is_source, bool through_modules,
          Variables given = {})
      : flow_(flow),
        context_(context),
        is_source_(std::move(is_source)),
        through_modules_(through_modules),
        names_(std::move(given)) {
    const auto steps = find_in_scope(
        flow.function().body(),
        {"assignment", "augmented_assignment", "for_statement", "for_in_clause", "call"});
    constexpr int kMostPasses = 4;  // Few values flow against the order of the text.
    for (int pass = 0; pass < kMostPasses; ++pass) {
      const std::size_t before = names_.size();
      for (const Node* step : steps) follow(*step);
      if (names_.size() == before) break;
    }
  }

  [[nodiscard]] bool reaches(const Node& node) const {
    if (is_source_(node)) return true;
    if (node.is("identifier")) return is_variable(node) && names_.contains(node.text);
    if (node.is("attribute") && context_.vocabulary.metadata.has(node.get("attribute").text))
      return false;
    if (node.is("call") && (context_.vocabulary.like.has(called_name(node)) ||
                            (!through_modules_ && !is_source_(node.get("function")) &&
                             callee_of(node, flow_, context_).kind == Callee::Kind::kSubmodule))) {
      return false;
    }
    return std::ranges::any_of(node.children, [&](const Node* child) { return reaches(*child); });
  }

 private:
  void follow(const Node& step) {
    if (step.is("call")) {
      const Node* list = dotted_root(step.get("function"));
      const std::string_view name = called_name(step);
      if ((name.ends_with('_') || context_.vocabulary.mutators.has(name)) && list != nullptr &&
          !flow_.is_receiver(*list) && reaches(step.get("arguments"))) {
        names_.insert(list->text);
      }
    } else if (step.find("right") != nullptr && reaches(step.get("right"))) {
      assign(step.get("left"));
    }
  }

  void assign(const Node& target) {
    if (target.is("identifier")) names_.insert(target.text);
    if (target.is("subscript")) assign(target.get("value"));
    if (!is_sequence(target)) return;
    for (const Node* part : target.children) assign(*part);
  }

  const Flow& flow_;
  const ClassContext& context_;
  Source is_source_;
  bool through_modules_;
  Variables names_;
};

// Empty if the node is no product.
std::vector<const Node*> factors_of(const Node& node, bool of_matrices) {
  std::vector<const Node*> factors;
  const std::string_view name = node.is("call") ? called_name(node) : "";
  if (is_one_of(name, {"einsum", "matmul", "bmm", "mm"}) ||
      (!of_matrices && is_one_of(name, {"mul", "mul_", "multiply"}))) {
    factors = argument_values(node);
    factors.push_back(&node.get("function"));
  } else if (node.shape == "$@$" || (!of_matrices && is_one_of(node.shape, {"$*$", "$*=$"}))) {
    factors.assign(node.children.begin(), node.children.end());
  }
  return factors;
}

// Whether a `topk` ranks the inputs' products with each other, as in attention. A router multiplies
// them by its weights.
bool ranks_tokens(const Node& topk, const Flow& flow, const ClassContext& context) {
  Variables parameters;
  for (const Parameter& parameter : flow.function().parameters)
    parameters.insert(parameter.name->text);
  parameters.erase(flow.function().receiver);
  const Derived inputs(flow, context, [](const Node&) { return false; }, true, parameters);
  const auto is_input = [&](const Node* factor) {
    const bool is_weight = factor->is("subscript") &&
                           !own_attribute(factor->get("value"), flow.function().receiver).empty();
    return !is_weight && inputs.reaches(*factor);
  };
  const auto compares = [&](const Node& node) {
    return std::ranges::count_if(factors_of(node, /*of_matrices=*/true), is_input) > 1;
  };
  return Derived(flow, context, compares, false).reaches(topk);
}

// Whether one operand of some product comes from each.
bool multiplies(const Node& body, const Derived& left, const Derived& right) {
  return find_node(body, [&](const Node& node) {
           const std::vector<const Node*> factors = factors_of(node, /*of_matrices=*/false);
           return std::ranges::any_of(factors, [&](const Node* one) {
             return left.reaches(*one) && std::ranges::any_of(factors, [&](const Node* other) {
                      return other != one && right.reaches(*other);
                    });
           });
         }) != nullptr;
}

// `x = layer(x)`, as in a stack of layers that run one after another.
bool is_chained(const Node& call, const Flow& flow, const ClassContext& context) {
  const Node* loop = enclosing_loop(call);
  if (loop == nullptr) return false;
  const Derived results(flow, context, [&](const Node& node) { return &node == &call; }, true);
  return results.reaches(call.get("arguments")) &&
         std::ranges::any_of(flow.uses(call.get("arguments")), [&](const Node* use) {
           return std::ranges::any_of(flow.reaching(*use).bindings,
                                      [](Reach reach) { return reach.around != nullptr; }) ||
                  find_node(*loop, [&](const Node& node) {
                    return node.field == "left" && node.is("subscript") &&
                           node.get("value").text == use->text;
                  }) != nullptr;
         });
}

// Whether a gate's output goes through a softmax or top-k, unlike that of an attention head's gate.
bool gate_chooses(const ExpertSet& set, const Flow& flow, const ClassContext& context) {
  const auto calls_gate = [&](const Node& node) {
    const std::string_view own = own_attribute(node, flow.function().receiver);
    return !own.empty() && call_of(node) != nullptr && set.is_gate(own);
  };
  const Derived scores(flow, context, calls_gate, false);
  return std::ranges::any_of(find_in_scope(flow.function().body(), {"call"}), [&](auto* call) {
    return is_one_of(called_name(*call), {"softmax", "topk"}) && scores.reaches(*call);
  });
}

std::string_view role_in(const ExpertSet& set, const Flow& flow, const ClassContext& context,
                         const Derived& routing) {
  const std::vector<ExpertUse> uses = find_expert_uses(set, flow, context).all;
  bool weighs = false;
  for (const ExpertUse& use : uses) {
    if (use.call != nullptr && is_chained(*use.call, flow, context)) return {};
    const Node& picked = use.value->field == "value" ? *use.value->parent : *use.value;
    if (picked.is("subscript") && routing.reaches(picked.get("subscript"))) return "selects";
    if (set.stacked && use.call != nullptr && routing.reaches(use.call->get("arguments")))
      return "selects";
    const Derived results(
        flow, context, [&](const Node& node) { return &node == use.value; }, true);
    weighs |=
        (use.is_member || use.call != nullptr || (set.stack && gate_chooses(set, flow, context))) &&
        multiplies(flow.function().body(), results, routing);
  }
  return weighs ? "weighs" : "";
}

}  // namespace

std::string_view role_of_gate(const ExpertSet& set, const ClassContext& context) {
  // Methods, each with the parameters through which a caller hands it the routing.
  std::vector<std::pair<const FunctionInfo*, Variables>> pending;
  for (const auto& [name, method] : context.methods) {
    if (name != "__init__" && !method->receiver.empty()) pending.emplace_back(method, Variables());
  }
  const std::size_t methods = pending.size();
  for (std::size_t i = 0; i < pending.size(); ++i) {
    const FunctionInfo& method = *pending[i].first;
    const auto is_gate = [&](const Node& node) {
      const std::string_view own = own_attribute(node, method.receiver);
      return !own.empty() && set.is_gate(own);
    };
    // A gate that is only a weight, as in a recurrent cell, must show that it chooses.
    std::set<const Node*> attention;
    const auto routes = [&](const Node& node) {
      if (attention.contains(&node)) return false;
      if (!node.is("call")) return call_of(node) != nullptr && is_gate(node);
      return called_name(node) == "topk" || (is_one_of(called_name(node), {"softmax", "argmax"}) &&
                                             find_node(node, is_gate) != nullptr);
    };
    if (i < methods && find_node(method.body(), routes) == nullptr) continue;
    const Flow flow(method);
    for (const Node* call : flow.all("call")) {
      if (called_name(*call) == "topk" && ranks_tokens(*call, flow, context))
        attention.insert(call);
    }
    const Derived routing(flow, context, routes, false, pending[i].second);
    if (const std::string_view role = role_in(set, flow, context, routing); !role.empty())
      return role;
    if (i >= methods) continue;
    for (const Node* call : find_in_scope(flow.function().body(), {"call"})) {
      const Callee callee = callee_of(*call, flow, context);
      if (callee.kind != Callee::Kind::kDefined || callee.object == nullptr) continue;
      const auto values = argument_values(*call);
      Variables given;
      for (std::size_t at = 0; at < values.size() && at + 1 < callee.function->parameters.size();
           ++at) {
        if (routing.reaches(*values[at]))
          given.insert(callee.function->parameters[at + 1].name->text);
      }
      if (!given.empty()) pending.emplace_back(callee.function, std::move(given));
    }
  }
  return {};
}

}  // namespace epweave
