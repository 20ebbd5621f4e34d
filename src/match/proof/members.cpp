#include "match/proof/members.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "syntax/nodes.h"
#include "text/strings.h"

namespace epweave {
namespace {

// How a value holds experts.
struct Holding {
  enum class Kind : std::uint8_t { kNothing, kExpert, kSet, kMany, kTuple, kMixed };

  Kind kind = Kind::kNothing;
  std::vector<Holding> parts;

  explicit operator bool() const { return kind != Kind::kNothing; }
  bool operator==(const Holding&) const = default;
};

using Holds = Holding::Kind;

Holding just(Holds kind) { return {kind, {}}; }
Holding many(const Holding& each) { return each ? Holding{Holds::kMany, {each}} : Holding{}; }

Holding tuple_of(std::vector<Holding> parts) {
  const bool any = std::ranges::any_of(parts, [](const Holding& part) { return bool(part); });
  return any ? Holding{Holds::kTuple, std::move(parts)} : Holding{};
}

bool binds_only_names(const Node& target) {
  return target.is("identifier") ||
         (is_sequence(target) && std::ranges::all_of(target.children, [](const Node* part) {
            return binds_only_names(*part);
          }));
}

class UseFinder {
 public:
  UseFinder(const ExpertSet& set, const Flow& flow, const ClassContext& context)
      : set_(set), flow_(flow), context_(context) {}

  ExpertUses run() {
    const auto reads = flow_.uses(flow_.function().body());
    reads_.insert(reads.begin(), reads.end());
    ExpertUses uses;
    walk(flow_.function().body(), [&](const Node& node) {
      const Holding held = holding(node);
      const Node* call = call_of(node);
      const bool callable = held.kind == (set_.stacked ? Holds::kSet : Holds::kExpert);
      if (node.is("parenthesized_expression")) return true;
      if (callable && call != nullptr) {
        uses.calls.push_back(call);
      } else if (uses.non_call_use == nullptr &&
                 (held ? !is_harmless(node, held) : walks_block(node))) {
        const Node* user = call_taking(node) != nullptr ? call_taking(node) : node.parent;
        uses.non_call_use = held && !user->is("block") ? user : &node;
      }
      return true;
    });
    return uses;
  }

 private:
  Holding holding(const Node& node) {
    if (const auto known = cache_.find(&node); known != cache_.end()) return known->second;
    cache_[&node] = {};  // Ends the recursion for a variable defined by itself.
    Holding held = compute(node);
    cache_[&node] = held;
    return held;
  }

  Holding compute(const Node& node) {
    if (node.is("parenthesized_expression")) return holding(*node.children.front());
    if (set_.name.empty() ? flow_.is_receiver(node) && reads_.contains(&node)
                          : own_attribute(node, flow_.function().receiver) == set_.name) {
      return just(Holds::kSet);
    }
    if (set_.stacked) return {};
    if (node.is("identifier")) return reads_.contains(&node) ? of_variable(node) : Holding{};
    if (node.is("call")) return of_call(node);
    if (node.is("list_comprehension")) return many(holding(node.get("body")));
    if (!node.is("subscript")) return {};
    const Holding whole = holding(node.get("value"));
    if (!whole) return {};
    if (node.get("subscript").is("slice")) return many(element(whole));
    return whole.kind == Holds::kSet ? just(Holds::kExpert) : element(whole);
  }

  [[nodiscard]] Holding element(const Holding& whole) const {
    if (whole.kind == Holds::kSet) return set_.keyed ? Holding{} : just(Holds::kExpert);
    if (whole.kind == Holds::kMany) return whole.parts.front();
    return whole ? just(Holds::kMixed) : Holding{};
  }

  Holding of_variable(const Node& name) {
    std::vector<Holding> options;
    for (const Reach reach : flow_.reaching(name).bindings) {
      const Binding& binding = *reach.binding;
      Holding held = binding.value == nullptr ? Holding{} : holding(*binding.value);
      if (binding.kind == Binding::Kind::kIterate) held = element(held);
      options.push_back(held ? project(*binding.pattern, *binding.target, held) : held);
    }
    if (options.empty()) return {};
    const bool agree = std::ranges::count(options, options.front()) == std::ssize(options);
    return agree ? options.front() : just(Holds::kMixed);
  }

  [[nodiscard]] Holding project(const Node& pattern, const Node& target,
                                const Holding& held) const {
    if (&pattern == &target) return held;
    const auto part = std::ranges::find_if(
        pattern.children, [&](const Node* child) { return child->contains(target); });
    if (pattern.shape == "($)") return project(**part, target, held);
    if (held.kind != Holds::kTuple || held.parts.size() != pattern.children.size()) {
      return held ? just(Holds::kMixed) : held;
    }
    return project(**part, target, held.parts[part - pattern.children.begin()]);
  }

  Holding of_call(const Node& call) {
    const Node& callee = unparenthesized(call.get("function"));
    const std::string_view name = called_name(call);
    if (callee.is("attribute")) {
      if (holding(callee.get("object")).kind != Holds::kSet) return {};
      if (is_one_of(name, {"values", "children"})) return many(just(Holds::kExpert));
      if (!is_one_of(name, {"items", "named_children"})) return {};
      return many(tuple_of({{}, just(Holds::kExpert)}));
    }
    std::vector<const Node*> arguments = arguments_of(call);
    std::erase_if(arguments, [](const Node* argument) { return argument->is("keyword_argument"); });
    if (arguments.empty() || flow_.is_local(name) || std::ranges::any_of(arguments, [&](auto* one) {
          return context_.index.is_starred(*one);
        })) {
      return {};
    }
    const Holding first = holding(*arguments.front());
    if (name == "getattr" && arguments.size() == 2 && first.kind == Holds::kSet) {
      return just(Holds::kExpert);
    }
    if (is_one_of(name, {"list", "tuple", "reversed"})) return many(element(first));
    if (name == "enumerate") return many(tuple_of({{}, element(first)}));
    if (name != "zip") return {};
    std::vector<Holding> parts;
    parts.reserve(arguments.size());
    for (const Node* argument : arguments) parts.push_back(element(holding(*argument)));
    return many(tuple_of(std::move(parts)));
  }

  // Whether the value goes only where we keep following it, or where any rank gives one answer.
  bool is_harmless(const Node& node, const Holding& held) {
    const Node& value = with_parentheses(node);
    const Node& parent = *value.parent;
    if (held.kind == Holds::kMixed) return false;
    if (parent.is("comparison_operator"))
      return is_one_of(parent.shape, {"$is$", "$is not$", "$in$", "$not in$"});
    if (value.field == "condition" || parent.is("not_operator")) return held.kind == Holds::kSet;
    if (value.field == "object") return is_harmless_attribute(parent, held);
    if (const Node* call = call_taking(value);
        call != nullptr && held.kind == Holds::kSet && call->get("function").text == "isinstance") {
      return true;
    }
    if (set_.stacked) return false;
    if (held.kind == Holds::kExpert && !parent.is({"assignment", "list_comprehension"}))
      return false;
    if (const Node* call = call_taking(value)) {
      const bool names_only = set_.keyed && held.kind == Holds::kSet;
      return holding(*call) || called_name(*call) == "len" ||
             (names_only && context_.vocabulary.containers.has(called_name(*call)));
    }
    if (parent.is({"assignment", "for_statement", "for_in_clause"})) {
      return value.field == "right" && !parent.parent->is("assignment") &&
             binds_only_names(parent.get("left"));
    }
    return is_one_of(value.field, {"value", "body"}) && holding(parent);
  }

  bool is_harmless_attribute(const Node& attribute, const Holding& held) {
    if (held.kind != Holds::kSet) return false;
    const std::string_view name = attribute.get("attribute").text;
    if (set_.stacked) {  // A slice of the weights has their dtype and device.
      const Node* last = &attribute;
      while (last->field == "object") last = last->parent;
      return is_one_of(last->get("attribute").text, {"dtype", "device", "training"});
    }
    const Node* call = call_of(attribute);
    if (call != nullptr && (name == "keys" || holding(*call))) return true;
    return set_.name.empty() && !walks_block(attribute);
  }

  // `self.parameters()` would list only this rank's experts. Taking the first one is harmless.
  [[nodiscard]] bool walks_block(const Node& node) {
    if (!context_.vocabulary.walkers.has(own_attribute(node, flow_.function().receiver))) {
      return false;
    }
    const Node* call = call_of(node);
    if (call == nullptr) return true;
    if (holding(*call)) return false;  // A container's children are followed.
    const Node* user = call_taking(*call);
    return user == nullptr || called_name(*user) != "next";
  }

  const ExpertSet& set_;
  const Flow& flow_;
  const ClassContext& context_;
  std::unordered_set<const Node*> reads_;
  std::unordered_map<const Node*, Holding> cache_;
};

}  // namespace

ExpertUses find_expert_uses(const ExpertSet& set, const Flow& flow, const ClassContext& context) {
  return UseFinder(set, flow, context).run();
}

}  // namespace epweave
