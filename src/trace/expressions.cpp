#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <ranges>

#include "syntax/nodes.h"
#include "text/strings.h"
#include "trace/interpreter.h"

namespace epweave::trace {
namespace {

std::optional<Value> parse_number(std::string_view written, bool is_float) {
  std::string digits(written);
  std::erase(digits, '_');
  const char* end = digits.data() + digits.size();
  if (is_float) {  // Apple's from_chars reads only integers.
    char* stop = nullptr;
    const double real = std::strtod(digits.c_str(), &stop);
    return stop == end && std::isfinite(real) ? std::optional<Value>(real) : std::nullopt;
  }
  std::int64_t number = 0;
  const auto parsed = std::from_chars(digits.data(), end, number);
  if (parsed.ec != std::errc() || parsed.ptr != end) return std::nullopt;
  return number;
}

// The operator after the child at `position`, from a shape such as "$<$not in$".
std::string symbol_after(const Node& node, std::size_t position) {
  std::size_t begin = 0;
  for (std::size_t i = 0; i <= position; ++i) begin = node.shape.find('$', begin) + 1;
  std::string symbol = node.shape.substr(begin, node.shape.find('$', begin) - begin);
  // Each word of a two-word operator shows under the name of the whole.
  if (symbol.starts_with("not")) return "not in";
  return symbol.starts_with("is") && symbol != "is" ? "is not" : symbol;
}

bool mentions(const Node& code, const Node& target) {
  return find_node(target, [&](const Node& name) {
           return name.is("identifier") && find_node(code, [&](const Node& use) {
                                             return use.text == name.text;
                                           }) != nullptr;
         }) != nullptr;
}

}  // namespace

Value Interpreter::evaluate(const Node& node, Object& frame) {
  const Step step(*this);
  if (node.is("identifier")) return look_up(node.text, frame);
  if (node.is("attribute")) {
    return attribute(evaluate(node.get("object"), frame), node.get("attribute").text);
  }
  if (node.is("call")) return evaluate_call(node, frame);
  if (node.is("none")) return None();
  if (node.is({"true", "false"})) return node.is("true");
  if (node.is({"integer", "float"})) {
    const auto number = parse_number(node.text, node.is("float"));
    if (number) return *number;
  }
  if (node.is({"string", "concatenated_string"})) return evaluate_string(node, frame);
  if (node.is({"parenthesized_expression", "type"})) return evaluate(*node.children.at(0), frame);
  if (node.is("binary_operator")) {
    const Value left = evaluate(node.get("left"), frame);
    return operate(symbol_after(node, 0), left, evaluate(node.get("right"), frame));
  }
  if (node.is("unary_operator") && node.shape != "~$") {
    return operate(node.shape.substr(0, 1), std::int64_t{0}, evaluate(node.get("argument"), frame));
  }
  if (node.is("comparison_operator")) return evaluate_comparison(node, frame);
  if (node.is({"boolean_operator", "not_operator", "conditional_expression"})) {
    return evaluate_logic(node, frame);
  }
  if (node.is("subscript")) return evaluate_subscript(node, frame);
  if (node.is({"list", "tuple", "set", "expression_list"})) return evaluate_display(node, frame);
  if (node.is("dictionary")) return evaluate_dict(node, frame);
  if (is_comprehension(node)) return evaluate_comprehension(node, frame);
  if (node.is("named_expression")) {
    const Value value = evaluate(node.get("value"), frame);
    assign(node.get("name"), value, frame);
    return value;
  }
  if (node.is("lambda")) {
    Object* function = make(Kind::kFunction);
    function->name = "lambda";
    function->node = &node;
    function->unit = frame.unit;
    function->outer = &frame;
    return function;
  }
  const Unknown result = unknown(Risk::kData, concat(quoted(node), " cannot be followed"));
  if (node.is({"yield", "await"})) throw Unfollowed{result.reason};
  return result;
}

Value Interpreter::evaluate_string(const Node& node, Object& frame) {
  std::string text;
  for (const Node* part : node.children) {
    if (part->is({"string_start", "string_end"})) continue;
    Value value = part->text;
    bool is_plain = part->text.find_first_of("\\{}") == std::string_view::npos ||
                    node.text.starts_with("r\"") || node.text.starts_with("r'");
    if (!part->is("string_content")) {
      is_plain = part->is("string") || part->shape == "{$}";
      value = evaluate(part->is("string") ? *part : *part->children.at(0), frame);
    }
    const auto piece = is_plain ? text_of(value) : std::nullopt;
    if (!piece) return because_of({value}, Risk::kData, "this string cannot be followed");
    text += *piece;
  }
  spend(text.size());
  return keep(std::move(text));
}

Value Interpreter::evaluate_display(const Node& node, Object& frame) {
  Object* result = make(node.is("list") ? Kind::kList : Kind::kTuple);
  for (const Node* child : node.children) {
    const Value value = evaluate(*child, frame);
    if (!frame.unit->index.is_starred(*child)) {
      result->items.push_back(value);
    } else if (const Object* known = elements(value)) {
      spend(known->items.size());
      result->items.insert(result->items.end(), known->items.begin(), known->items.end());
    } else {
      mark_unknown(*result, because_of({value}, risk_of(value), "this cannot be unpacked"));
    }
  }
  return node.is("set") ? call(look_up("set", *library("builtins").globals), {{result}}) : result;
}

Value Interpreter::evaluate_dict(const Node& node, Object& frame) {
  Object* result = make(Kind::kDict);
  for (const Node* child : node.children) {
    if (child->is("pair")) {
      const Value key = evaluate(child->get("key"), frame);
      set_item(result, key, evaluate(child->get("value"), frame));
    } else {
      call(attribute(result, "update"), {{evaluate(*child->children.at(0), frame)}});
    }
  }
  return result;
}

Value Interpreter::choose(const Value& condition, const std::function<Value()>& yes,
                          const std::function<Value()>& no) {
  if (const auto known = truth(condition)) return *known ? yes() : no();
  return either(
             because_of({condition}, Risk::kData, "this condition is not known"),
             [&] { return Outcome{Flow::kNext, yes()}; },
             [&] { return Outcome{Flow::kNext, no()}; })
      .value;
}

Value Interpreter::evaluate_logic(const Node& node, Object& frame) {
  const auto child = [&](std::size_t position) {
    return [&, position] { return evaluate(*node.children.at(position), frame); };
  };
  if (node.is("conditional_expression")) return choose(child(1)(), child(0), child(2));
  const Value first = child(0)();
  if (node.is("not_operator")) return choose(first, [] { return false; }, [] { return true; });
  const auto keep_first = [&] { return first; };
  return node.shape == "$and$" ? choose(first, child(1), keep_first)
                               : choose(first, keep_first, child(1));
}

Value Interpreter::evaluate_comparison(const Node& node, Object& frame) {
  Value left = evaluate(*node.children.at(0), frame);
  for (std::size_t i = 1; i < node.children.size(); ++i) {
    const Value right = evaluate(*node.children[i], frame);
    const auto holds = compare(symbol_after(node, i - 1), left, right);
    if (!holds) {
      return because_of({left, right}, Risk::kData, concat(quoted(node), " cannot be decided"));
    }
    if (!*holds) return false;
    left = right;
  }
  return true;
}

Value Interpreter::evaluate_subscript(const Node& node, Object& frame) {
  const Value owner = evaluate(node.get("value"), frame);
  const Node& index = node.get("subscript");
  if (node.children.size() > 2) {
    Object* key = make(Kind::kTuple);
    for (const Node* part : node.children | std::views::drop(1)) {
      key->items.push_back(part->text == ":" ? Value(part->text) : evaluate(*part, frame));
    }
    return item(owner, key);
  }
  if (!index.is("slice")) return item(owner, evaluate(index, frame));
  std::array<Value, 3> bounds;
  std::size_t position = 0;
  auto child = index.children.begin();
  for (const char token : index.shape) {
    if (token == '$') bounds.at(position) = evaluate(**child++, frame);
    if (token == ':') ++position;
  }
  return slice(owner, bounds);
}

Value Interpreter::evaluate_comprehension(const Node& node, Object& frame) {
  Object& scope = *make(Kind::kFrame);
  scope.outer = &frame;
  scope.unit = frame.unit;
  Object* result = make(node.is("dictionary_comprehension") ? Kind::kDict : Kind::kList);
  comprehend(node, 1, scope, *result);
  if (!node.is("set_comprehension")) return result;
  return call(look_up("set", *library("builtins").globals), {{result}});
}

void Interpreter::comprehend(const Node& node, std::size_t clause, Object& frame, Object& result) {
  const Step step(*this);
  const Node& body = node.get("body");
  if (clause == node.children.size()) {
    const Value first = evaluate(body.is("pair") ? body.get("key") : body, frame);
    if (body.is("pair")) return set_item(&result, first, evaluate(body.get("value"), frame));
    return changing(result).items.push_back(first);
  }
  const Node& part = *node.children[clause];
  const auto proceed = [&] {
    comprehend(node, clause + 1, frame, result);
    return Value();
  };
  const auto stop = [] { return Value(); };
  if (part.is("if_clause")) {
    choose(evaluate(*part.children.at(0), frame), proceed, stop);
    return;
  }
  const Node& target = part.get("left");
  const Value source = evaluate(part.get("right"), frame);
  const Object* known = elements(source);
  if (known == nullptr) {
    const Unknown element = because_of({source}, risk_of(source), "this loop cannot be followed");
    assign(target, element, frame);
    choose(element, proceed, stop);
    return;
  }

  // Hundreds of experts are built by one expression. If it changes nothing else, once is enough.
  std::size_t done = 0;
  if (node.children.size() == 2 && known->items.size() > 1 && body.is("call") &&
      !mentions(body, target)) {
    const std::size_t opened = objects_.size() + 1;
    Value first;
    const bool changed_others = changes_old_objects([&] { first = evaluate(body, frame); });
    Object* prototype = as_object(first, Kind::kInstance);
    if (prototype != nullptr && prototype->birth >= opened && !changed_others) {
      for (std::size_t i = 0; i < known->items.size(); ++i) {
        Object* copy = make(Kind::kInstance);
        copy->type = prototype->type;
        copy->outer = prototype->outer;
        copy->prototype = &materialized(*prototype);
        copy->private_from = opened;
        result.items.emplace_back(copy);
      }
      return;
    }
    result.items.push_back(first);
    done = 1;
  }
  for (; done < known->items.size(); ++done) {
    assign(target, Value(known->items[done]), frame);
    proceed();
  }
}

}  // namespace epweave::trace
