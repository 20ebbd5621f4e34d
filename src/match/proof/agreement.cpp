#include "match/proof/agreement.h"

#include <algorithm>

#include "contract/error.h"
#include "syntax/nodes.h"
#include "text/strings.h"

namespace epweave {
namespace {

// The tests that decide whether `child` runs, given that its parent does. Null stands for a test
// that cannot be named.
std::vector<const Node*> tests_for(const Node& child) {
  const Node& parent = *child.parent;
  std::vector<const Node*> tests;
  if (parent.is({"if_statement", "elif_clause"}) && child.field != "condition") {
    for (const Node* earlier : parent.children) {
      if (earlier == &child) break;
      if (earlier->field == "condition") tests.push_back(earlier);
      if (earlier->is("elif_clause")) tests.push_back(&earlier->get("condition"));
    }
  } else if (parent.is("conditional_expression") && &child != parent.children[1]) {
    tests.push_back(parent.children[1]);
  } else if (parent.is("boolean_operator") && child.field == "right") {
    tests.push_back(&parent.get("left"));
  } else if (parent.is({"except_clause", "case_clause", "assert_statement"}) ||
             (child.is("else_clause") && !parent.is("if_statement"))) {
    tests.push_back(nullptr);
  }
  return tests;
}

class Agreement {
 public:
  Agreement(const Flow& flow, const ClassContext& context) : flow_(flow), context_(context) {}

  // Whether the expression depends only on the module's settings, and not on the batch.
  bool on(const Node* expression) {
    if (expression == nullptr) return false;
    const auto varies = [&](const Node& node) {
      return node.is("call") && !context_.vocabulary.containers.has(called_name(node)) &&
             !is_one_of(called_name(node),
                        {"range", "len", "getattr", "hasattr", "is_grad_enabled"});
    };
    return find_node(*expression, varies) == nullptr &&
           std::ranges::all_of(flow_.uses(*expression), [&](const Node* use) {
             return flow_.is_receiver(*use) ||
                    std::ranges::all_of(flow_.reaching(*use).bindings,
                                        [&](Reach reach) { return on(*reach.binding); });
           });
  }

  // Whether ranks agree on every test between `node` and its ancestor `outer`.
  bool on_path(const Node& node, const Node& outer) {
    for (const Node* child = &node; child != &outer; child = child->parent) {
      if (!std::ranges::all_of(tests_for(*child), [&](const Node* test) { return on(test); })) {
        return false;
      }
    }
    return true;
  }

  bool on_trips(const Node& loop, const Node& region) {
    if (is_comprehension(loop)) {
      return std::ranges::all_of(
          loop.children, [&](const Node* clause) { return clause->field == "body" || on(clause); });
    }
    const auto jumps =
        find_in_scope(loop, {"break_statement", "continue_statement", "return_statement"});
    return loop.is("for_statement") && on(&loop.get("right")) &&
           std::ranges::all_of(jumps, [&](const Node* jump) {
             return region.contains(*jump) || on_path(*jump, loop);
           });
  }

 private:
  bool on(const Binding& binding) {
    const auto [known, is_new] = bindings_.emplace(&binding, false);
    if (!is_new) return known->second;
    const bool plain =
        binding.kind == Binding::Kind::kAssign || binding.kind == Binding::Kind::kIterate;
    const bool agreed =
        plain && on(binding.value) && on_path(*binding.owner, flow_.function().body());
    return bindings_[&binding] = agreed;
  }

  const Flow& flow_;
  const ClassContext& context_;
  std::map<const Binding*, bool> bindings_;
};

}  // namespace

bool ranks_reach_together(const Node& region, const Flow& flow, const ClassContext& context) {
  Agreement agreement(flow, context);
  const Node& body = flow.function().body();
  for (const Node* child = &region; child != &body; child = child->parent) {
    const Node& parent = *child->parent;
    if (opens_scope(parent)) {
      throw Refusal(codes::kLoopShape, region.span.begin,
                    "the experts are called inside a nested function");
    }
    const bool repeats =
        (is_loop(parent) && child->field != "right" && !child->is("else_clause")) ||
        is_comprehension(parent);
    if (repeats && !(agreement.on_trips(parent, region) && agreement.on_path(region, parent))) {
      throw Refusal(codes::kUnevenExchanges, parent.span.begin,
                    "each pass of this loop would be one exchange, and the number of passes can "
                    "depend on the rank's batch");
    }
  }
  const auto& returns = flow.all("return_statement");
  return agreement.on_path(region, body) && std::ranges::all_of(returns, [&](const Node* exit) {
           return exit->span.end > region.span.begin || agreement.on_path(*exit, body);
         });
}

bool is_conditional_within(const Node& node, const Node& outer) {
  for (const Node* child = &node; child != &outer; child = child->parent) {
    if (!tests_for(*child).empty()) return true;
  }
  return false;
}

}  // namespace epweave
