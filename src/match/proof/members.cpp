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

// The right side of `a, b = c, d`.
bool is_unpacked(const Node& node) {
  return is_sequence(node) && node.field == "right" && node.parent->is("assignment") &&
         is_sequence(node.parent->get("left"));
}

class UseFinder {
 public:
  UseFinder(const ExpertSet& set, const Flow& flow, const ClassContext& context)
      : set_(set), flow_(flow), context_(context) {}

  ExpertUses run() {
    const auto reads = flow_.uses(flow_.function().body());
    reads_.insert(reads.begin(), reads.end());
    walk(flow_.function().body(), [&](const Node& node) {
      if (!node.is("parenthesized_expression")) account_for(node, holding(node));
      return true;
    });
    return std::move(uses_);
  }

 private:
  void account_for(const Node& node, const Holding& held) {
    const bool is_member = held.kind == Holds::kExpert;
    if (const Node* call = held ? call_made_by(node, held) : nullptr) {
      uses_.all.push_back({&node, call, is_member, call == call_of(node) && held.parts.empty()});
      uses_.needs_stand_ins |= call != call_of(node);
    } else if (held ? !is_harmless(node, held) : walks_block(node)) {
      ExpertUse& use = uses_.all.emplace_back(ExpertUse{&node, nullptr, is_member});
      use.may_call = held.kind == Holds::kMixed && call_of(node) != nullptr;
      uses_.needs_stand_ins |= !set_.stacked;
    }
  }

  [[nodiscard]] const Node* call_made_by(const Node& node, const Holding& held) const {
    if (set_.stacked) return held.kind == Holds::kSet ? call_of(node) : nullptr;
    if (held.kind != Holds::kExpert || set_.tensors) return nullptr;
    if (const Node* call = call_of(node)) return call;
    const Node& value = with_parentheses(node);
    if (value.field != "object") return checkpoint_of(node);
    const std::string_view name = value.parent->get("attribute").text;
    const bool is_modules_own = context_.vocabulary.walkers.has(name) ||
                                context_.vocabulary.views.has(name) || name.ends_with('_');
    return is_modules_own ? nullptr : call_of(*value.parent);
  }

  // Format 1 has only the members themselves.
  Holding within_member() {
    uses_.needs_stand_ins = true;
    return {Holds::kExpert, {just(Holds::kExpert)}};
  }

  Holding holding(const Node& node) {
    if (const auto known = cache_.find(&node); known != cache_.end()) return known->second;
    cache_[&node] = {};  // Ends the recursion for a variable defined by itself.
    Holding held = compute(node);
    cache_[&node] = held;
    return held;
  }

  Holding compute(const Node& node) {
    if (node.is("parenthesized_expression")) return holding(*node.children.front());
    if (is_named(node)) return just(set_.name.ends_with('*') ? Holds::kExpert : Holds::kSet);
    if (set_.stacked) return {};
    if (node.is("identifier")) return reads_.contains(&node) ? of_variable(node) : Holding{};
    if (node.is("call")) return of_call(node);
    if (is_unpacked(node)) {
      std::vector<Holding> parts;
      for (const Node* part : node.children) parts.push_back(holding(*part));
      return tuple_of(std::move(parts));
    }
    if (node.is("list_comprehension")) return many(holding(node.get("body")));
    if (!node.is("subscript")) return {};
    const Holding whole = holding(node.get("value"));
    if (!whole) return {};
    if (whole.kind == Holds::kExpert) return within_member();
    if (set_.stack && whole.kind == Holds::kSet && !is_one_number(node.get("subscript"), flow_))
      return {};
    if (node.get("subscript").is("slice")) return many(element(whole));
    return whole.kind == Holds::kSet ? just(Holds::kExpert) : element(whole);
  }

  [[nodiscard]] bool is_named(const Node& node) const {
    if (set_.name.empty()) return flow_.is_receiver(node) && reads_.contains(&node);
    const bool may_be =
        set_.name.ends_with('*')
            ? node.is({"call", "subscript"})
            : node.is("attribute") && set_.name.ends_with(node.get("attribute").text);
    return may_be && set_named_by(node, flow_.function().receiver) == set_.name;
  }

  Holding element(const Holding& whole) {
    if (whole.kind == Holds::kSet) return set_.keyed ? Holding{} : just(Holds::kExpert);
    if (whole.kind == Holds::kMany) return whole.parts.front();
    if (whole.kind == Holds::kExpert) return within_member();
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
      const Holds object = holding(callee.get("object")).kind;
      if (object == Holds::kExpert && !set_.tensors && is_one_of(name, {"to", "cuda", "cpu"}))
        return within_member();
      if (object != Holds::kSet) return {};
      if (set_.stack) {
        return name == "unbind" && arguments_of(call).empty() ? many(just(Holds::kExpert))
                                                              : Holding{};
      }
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
      return is_harmless_for_member(value);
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

  bool is_harmless_for_member(const Node& value) {
    const Node& parent = *value.parent;
    const Node* call = call_taking(value);
    const bool harmless =
        parent.is("expression_statement") || is_unpacked(parent) ||
        (value.field == "value" && holding(parent)) ||
        (call != nullptr &&
         (holding(*call) || is_one_of(called_name(*call), {"isinstance", "len"}))) ||
        (parent.is({"for_statement", "for_in_clause"}) && binds_only_names(parent.get("left")));
    uses_.needs_stand_ins |= harmless;
    return harmless;
  }

  // What `expert.up.weight.dtype` and `next(expert.parameters()).device` end by asking.
  static std::string_view last_question(const Node& attribute, const NameList& metadata) {
    for (const Node* link = &attribute;;) {
      if (link->is("attribute")) {
        const std::string_view name = link->get("attribute").text;
        if (metadata.has(name) || name == "training") return name;
      }
      const Node* user = link->is("call") ? call_taking(*link) : nullptr;
      const bool walks = link->is("attribute") && link->get("attribute").text == "parameters";
      if (user != nullptr && called_name(*user) == "next") {
        link = user;
      } else if (link->field == "object" ||
                 (link->field == "value" && link->parent->is("subscript")) ||
                 (walks && call_of(*link) != nullptr)) {
        link = link->parent;
      } else {
        return {};
      }
    }
  }

  bool is_harmless_attribute(const Node& attribute, const Holding& held) {
    const std::string_view name = attribute.get("attribute").text;
    const std::string_view question = last_question(attribute, context_.vocabulary.metadata);
    if (set_.stacked) {  // A slice of the weights has their dtype and device.
      return is_one_of(question, {"dtype", "device", "training"}) ||
             (attribute.field != "left" && set_.is_setting && set_.is_setting(name));
    }
    const bool moves = call_of(attribute) != nullptr && held.kind == Holds::kExpert &&
                       holding(*call_of(attribute));
    if (moves || (!question.empty() && (held.kind != Holds::kSet || !set_.name.empty()))) {
      uses_.needs_stand_ins |= !set_.stack;
      return true;
    }
    if (held.kind != Holds::kSet) return false;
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
  ExpertUses uses_;
  std::unordered_set<const Node*> reads_;
  std::unordered_map<const Node*, Holding> cache_;
};

// "expert_" for `f"expert_{i}"`, `"expert_%d" % i` and the like.
std::string_view prefix_of_name(const Node& name) {
  const Node* text = find_node(name, [](const Node& node) { return node.is("string"); });
  if (text == nullptr || text->span.begin != name.span.begin) return {};
  const std::string_view rest = text->text.substr(text->text.find_first_of("\"'") + 1);
  const auto length =
      static_cast<std::size_t>(std::ranges::find_if_not(rest, is_word_byte) - rest.begin());
  const bool is_whole = text == &name && length + 1 == rest.size();
  return is_whole ? std::string_view() : rest.substr(0, length);
}

}  // namespace

const Node& ExpertUse::shown() const {
  const Node* user = call_taking(*value) != nullptr ? call_taking(*value) : value->parent;
  return user->is({"block", "for_statement", "for_in_clause"}) ? *value : *user;
}

std::string set_named_by(const Node& node, std::string_view receiver) {
  if (node.is("attribute")) {
    const std::string_view name = node.get("attribute").text;
    if (!own_attribute(node, receiver).empty()) return std::string(name);
    const Node& object = unparenthesized(node.get("object"));
    const std::string holder = object.is("attribute") ? set_named_by(object, receiver) : "";
    return holder.empty() ? holder : concat(holder, '.', name);
  }
  const Node* name = nullptr;
  if (node.is("subscript") && own_attribute(node.get("value"), receiver) == "_modules") {
    name = &node.get("subscript");
  } else if (node.is("call") && called_name(node) == "getattr") {
    const auto arguments = arguments_of(node);
    if (arguments.size() == 2 && arguments.front()->text == receiver) name = arguments.back();
  }
  const std::string_view prefix = name == nullptr ? "" : prefix_of_name(*name);
  return prefix.empty() ? "" : concat(prefix, '*');
}

bool is_one_number(const Node& index, const Flow& flow) {
  const Node* number = &unparenthesized(index);
  for (int steps = 0; steps < 4; ++steps) {
    if (number->is("integer")) return true;
    if (number->is("call")) return is_one_of(called_name(*number), {"int", "item"});
    if (number->is("subscript") && number->get("subscript").is("integer")) {
      number = &number->get("value");
      continue;
    }
    if (!number->is("identifier")) return false;
    const auto& sources = flow.reaching(*number).bindings;
    if (sources.size() != 1) return false;
    const Binding& binding = *sources.front().binding;
    if (binding.kind == Binding::Kind::kIterate) return true;
    if (binding.kind != Binding::Kind::kAssign || binding.pattern != binding.target) return false;
    number = binding.value;
  }
  return false;
}

const Node* number_given_to(const Node& call, const Flow& flow) {
  const auto values = argument_values(call);
  for (const Node* value : values) {
    if (!value->is("identifier") || flow.reaching(*value).bindings.size() != 1) continue;
    const Binding& binding = *flow.reaching(*value).bindings.front().binding;
    if (binding.kind != Binding::Kind::kIterate || !binding.value->is("call")) continue;
    const std::string_view source = called_name(*binding.value);
    const bool counts =
        binding.pattern == binding.target
            ? is_one_of(source, {"range", "tolist", "unique"})
            : source == "enumerate" && binding.pattern->children[0] == binding.target;
    const bool is_named = value->text.find("expert") != std::string_view::npos;
    if (counts && (values.size() == 2 || is_named)) return value;
  }
  return nullptr;
}

const Node* checkpoint_of(const Node& function) {
  const Node* call = call_taking(function);
  if (call == nullptr || arguments_of(*call).front() != &with_parentheses(function)) return nullptr;
  return called_name(*call).find("checkpoint") == std::string_view::npos ? nullptr : call;
}

ExpertUses find_expert_uses(const ExpertSet& set, const Flow& flow, const ClassContext& context) {
  return UseFinder(set, flow, context).run();
}

}  // namespace epweave
