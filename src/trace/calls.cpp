#include <algorithm>

#include "syntax/nodes.h"
#include "text/strings.h"
#include "trace/interpreter.h"

namespace epweave::trace {
namespace {

bool may_change_arguments(const Node& function) {
  return find_node(function, [](const Node& node) {
           if (node.is({"assignment", "augmented_assignment"})) {
             return !node.get("left").is("identifier");
           }
           return node.is("delete_statement") ||
                  (node.is("call") && node.parent->is("expression_statement"));
         }) != nullptr;
}

std::vector<Value> values_of(const Arguments& arguments) {
  std::vector<Value> values = arguments.positional;
  for (const auto& keyword : arguments.keywords) values.push_back(keyword.second);
  return values;
}

}  // namespace

Value Interpreter::evaluate_callee(const Node& function, Object& frame) {
  if (!function.is("attribute")) return evaluate(function, frame);
  const Value owner = evaluate(function.get("object"), frame);
  const std::string_view name = function.get("attribute").text;
  if (const auto method = find_attribute(owner, name)) return *method;
  // The library lacks this method, and it may change the module in any way.
  const Unknown result = unknown(risk_of(owner), concat(quoted(function), " cannot be followed"));
  if (is_module(owner)) mark_unknown(*as_object(owner), result);
  return result;
}

bool Interpreter::is_module(const Value& value) {
  const Object* instance = as_object(value, Kind::kInstance);
  return instance != nullptr && derives_from(*instance->type, "torch", "Module");
}

Value Interpreter::evaluate_call(const Node& node, Object& frame) {
  const Node& function = node.get("function");
  if (function.text == "super") {
    const Object* method = &frame;
    while (method != nullptr && !method->receiver) method = method->outer;
    if (method == nullptr || method->type == nullptr || as_object(*method->receiver) == nullptr ||
        !as_object(*method->receiver, Kind::kInstance) ==
            !as_object(*method->receiver, Kind::kClass)) {
      throw Unfollowed{reason("this use of `super` cannot be followed")};
    }
    const std::vector<const Node*> given = arguments_of(node);
    Object* parent = make(Kind::kSuper);
    parent->type = given.empty() ? method->type : as_object(evaluate(*given[0], frame));
    parent->receiver = method->receiver;
    return parent;
  }

  const Value callee = evaluate_callee(function, frame);
  Arguments arguments;
  for (const Node* argument : arguments_of(node)) {
    if (argument->is("keyword_argument")) {
      arguments.keywords.emplace_back(argument->get("name").text,
                                      evaluate(argument->get("value"), frame));
      continue;
    }
    const bool by_name = argument->is("dictionary_splat");
    const Value value = evaluate(by_name ? *argument->children.at(0) : *argument, frame);
    if (!by_name && !frame.unit->index.is_starred(*argument)) {
      arguments.positional.push_back(value);
      continue;
    }
    const Object* unpacked = by_name ? as_object(value, Kind::kDict) : elements(value);
    if (unpacked == nullptr || unpacked->unknown_change) {
      arguments.unseen = because_of({value}, risk_of(value), "this cannot be unpacked");
      continue;
    }
    for (std::size_t i = 0; i < unpacked->items.size(); ++i) {
      if (!by_name) {
        arguments.positional.push_back(unpacked->items[i]);
      } else if (const auto* key = as_string(unpacked->keys[i])) {
        arguments.keywords.emplace_back(*key, unpacked->items[i]);
      }
    }
  }
  return call(callee, std::move(arguments));
}

Value Interpreter::call(const Value& callee, Arguments arguments) {
  const Step step(*this);
  Object* object = as_object(callee);
  if (object != nullptr && !arguments.unseen) {
    if (object->kind == Kind::kFunction) return call_function(*object, std::move(arguments));
    if (object->kind == Kind::kClass) return instantiate(*object, std::move(arguments));
    if (object->kind == Kind::kNative) return call_native(object->name, arguments);
  }
  return call_unseen(callee, arguments);
}

Value Interpreter::call_unseen(const Value& callee, const Arguments& arguments) {
  const Object* object = as_object(callee);

  const Risk own = risk_of(callee);
  Unknown result = because_of({callee, arguments.unseen ? Value(*arguments.unseen) : Value()}, own,
                              "this call cannot be followed");
  if (arguments.unseen) result.risk = std::max(result.risk, arguments.unseen->risk);
  const std::vector<Value> given = values_of(arguments);
  for (const Value& value : given) result.risk = std::max(result.risk, risk_of(value));
  for (const Value& value : given) {
    const bool has_modules = is_module(value) || risk_of(value) == Risk::kBlocks ||
                             (as_sequence(value) != nullptr && risk_of(value) > Risk::kData);
    // An unknown callee may be a method that stores the modules anywhere.
    if (has_modules && as_unknown(callee) != nullptr) throw Unfollowed{result.reason};
    if (has_modules && own > Risk::kData && as_object(value) != nullptr) {
      mark_unknown(*as_object(value), result);
    }
  }
  if (own > Risk::kData && asks_for_experts(arguments)) result.risk = Risk::kBlocks;
  if (Object* self =
          object != nullptr && object->receiver ? as_object(*object->receiver) : nullptr) {
    mark_unknown(*self, result);
  }
  return result;
}

void Interpreter::bind_parameters(const Object& function, Arguments arguments, Object& frame) {
  const auto mismatch = [&](std::string_view problem) {
    return Unfollowed{reason(concat("this call of `", function.name, "` ", problem))};
  };
  const Node* parameters = function.node->find("parameters");
  auto next = arguments.positional.begin();
  bool by_name_only = false;
  for (const Node* parameter :
       parameters != nullptr ? parameters->children : std::pmr::vector<const Node*>()) {
    const Node* name = find_node(*parameter, [](const Node& n) { return n.is("identifier"); });
    by_name_only = by_name_only || parameter->is("keyword_separator");
    if (name == nullptr) continue;
    const auto keyword = std::ranges::find_if(
        arguments.keywords, [&](const auto& given) { return given.first == name->text; });
    if (name->parent->is("dictionary_splat_pattern")) {
      Object* rest = make(Kind::kDict);
      for (const auto& [key, value] : std::exchange(arguments.keywords, {})) {
        rest->keys.emplace_back(key);
        rest->items.push_back(value);
      }
      frame.set(name->text, rest);
    } else if (function.unit->index.is_starred(*parameter)) {
      frame.set(name->text, make(Kind::kTuple, {next, arguments.positional.end()}));
      next = arguments.positional.end();
      by_name_only = true;
    } else if (!by_name_only && next != arguments.positional.end()) {
      frame.set(name->text, *next++);
    } else if (keyword != arguments.keywords.end()) {
      frame.set(name->text, keyword->second);
      arguments.keywords.erase(keyword);
    } else if (const Node* fallback = parameter->find("value")) {
      frame.set(name->text, evaluate(*fallback, *function.outer));
    } else {
      throw mismatch(concat("gives no `", name->text, '`'));
    }
  }
  if (next != arguments.positional.end()) throw mismatch("has too many arguments");
  if (!arguments.keywords.empty()) {
    throw mismatch(concat("has an unexpected `", arguments.keywords[0].first, '`'));
  }
}

Value Interpreter::call_function(Object& function, Arguments arguments) {
  if (function.receiver) {
    arguments.positional.insert(arguments.positional.begin(), *function.receiver);
  }
  Object& frame = *make(Kind::kFrame);
  frame.outer = function.outer;
  frame.unit = function.unit;
  frame.type = function.type;
  if (function.type != nullptr && !arguments.positional.empty()) {
    frame.receiver = arguments.positional[0];
  }
  const Reason caller = here_;
  Value result;
  try {
    bind_parameters(function, arguments, frame);
    const Node& body = function.node->get("body");
    result = function.node->is("lambda") ? evaluate(body, frame) : run(body, frame).value;
  } catch (const Unfollowed& unfollowed) {
    Unknown lost{
        risk_of_calling(function.type != nullptr && function.name == "__init__" ? *function.type
                                                                                : function),
        unfollowed.reason};
    if (lost.risk > Risk::kData && asks_for_experts(arguments)) lost.risk = Risk::kBlocks;
    const std::vector<Value> given = values_of(arguments);
    for (const Value& value : given) lost.risk = std::max(lost.risk, risk_of(value));
    for (const Value& value : given) {
      Object* object = as_object(value);
      if (object != nullptr && object->can_change() && may_change_arguments(*function.node) &&
          (object->kind != Kind::kInstance || &value == given.data())) {
        mark_unknown(*object, lost);
      }
    }
    result = lost;
  }
  here_ = caller;
  return result;
}

Value Interpreter::instantiate(Object& type, Arguments arguments) {
  for (const std::string_view hook : {"__new__", "__setattr__", "__getattribute__"}) {
    if (member(type, hook) == nullptr) continue;
    const Risk risk = asks_for_experts(arguments) ? Risk::kBlocks : risk_of_calling(type);
    return unknown(std::max(risk, Risk::kWeights),
                   concat(type.name, " has a `", hook, "` of its own"));
  }
  Object* instance = make(Kind::kInstance);
  instance->type = &type;
  for (const Value& given : values_of(arguments)) {
    Object* config = as_object(given, Kind::kInstance);
    if (config != nullptr && !config->type->unit->is_library && instance->outer == nullptr &&
        !derives_from(*config->type, "torch", "Module")) {
      instance->outer = config;
    }
  }
  const Value* constructor = member(type, "__init__");
  if (type.is_dataclass && type.find("__init__") == nullptr &&
      !derives_from(type, "transformers", "PreTrainedConfig")) {
    arguments.positional.insert(arguments.positional.begin(), instance);
    call(*global(library("builtins"), "_fill_dataclass"), std::move(arguments));
  } else if (constructor != nullptr) {
    call(bind(*constructor, instance, type), std::move(arguments));
  }
  return instance;
}

}  // namespace epweave::trace
