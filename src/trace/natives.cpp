// The functions that the library cannot define in its own language. Only it sees those with `_`.

#include <re2/re2.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <ranges>

#include "text/strings.h"
#include "trace/interpreter.h"

namespace epweave::trace {
namespace {

constexpr double kLargestWhole = 9e18;

std::string_view type_name(const Value& value) {
  constexpr std::array<std::string_view, 5> kScalars{"NoneType", "bool", "int", "float", "str"};
  if (value.index() < kScalars.size()) return kScalars.at(value.index());
  if (as_object(value, Kind::kList) != nullptr) return "list";
  if (as_object(value, Kind::kTuple) != nullptr) return "tuple";
  return as_object(value, Kind::kDict) != nullptr ? "dict" : "";
}

}  // namespace

bool Interpreter::is_native(std::string_view name) {
  return is_one_of(
      name, {"bool",    "int",  "float",   "str",           "list",        "tuple",     "dict",
             "type",    "len",  "range",   "isinstance",    "getattr",     "hasattr",   "setattr",
             "delattr", "vars", "_append", "_remove",       "_unknown",    "_is_known", "_fields",
             "_clone",  "_log", "_search", "_config_class", "_model_class"});
}

Value Interpreter::call_native(std::string_view name, Arguments& arguments) {
  const std::vector<Value>& given = arguments.positional;
  if (name == "dict") {
    Object* dict = make(Kind::kDict);
    call(attribute(dict, "update"), arguments);
    return dict;
  }
  if (arguments.keywords.empty()) {
    if (given.empty() && is_one_of(name, {"list", "tuple"})) {
      return make(name == "list" ? Kind::kList : Kind::kTuple);
    }
    if (!given.empty()) {
      if (const auto result = call_on_attributes(name, given)) return *result;
      if (const auto result = call_on_containers(name, given)) return *result;
      if (const auto result = call_on_scalars(name, given)) return *result;
    }
  }
  const bool passes_on = is_one_of(name, {"list", "tuple", "getattr", "type", "_clone"});
  const Unknown result =
      because_of(given, passes_on ? risk_of(make(Kind::kList, given)) : Risk::kData,
                 concat("this use of `", name, "` cannot be followed"));
  if (is_one_of(name, {"setattr", "delattr", "_append", "_remove"}) && !given.empty()) {
    if (Object* changed = as_object(given[0])) {
      mark_unknown(*changed, {risk_of(make(Kind::kList, given)), result.reason});
    } else if (name.ends_with("attr")) {
      throw Unfollowed{result.reason};
    }
  }
  return result;
}

std::optional<Value> Interpreter::call_on_attributes(std::string_view name,
                                                     const std::vector<Value>& given) {
  const Value& owner = given[0];
  Object* instance = as_object(owner, Kind::kInstance);
  if (name == "type" && instance != nullptr) return instance->type;
  if (name == "type" && is_native(type_name(owner))) {
    return look_up(type_name(owner), *library("builtins").globals);
  }
  if (name == "isinstance" && given.size() == 2) return is_instance(owner, given[1]);
  if (name == "_clone" && as_unknown(owner) == nullptr) {
    std::map<Object*, Object*> clones;
    return clone(owner, 0, clones);
  }
  if (name == "vars" && instance != nullptr && !instance->unknown_change) {
    Object* dict = make(Kind::kDict);
    for (const auto& [key, value] : materialized(*instance).attributes) set_item(dict, key, value);
    return dict;
  }
  if (name == "_fields") {
    std::vector<Value> names;
    for (const Object* base : instance->type->lineage | std::views::reverse) {
      for (const Value& field : base->items) {
        if (std::ranges::count(names, field) == 0) names.push_back(field);
      }
    }
    return make(Kind::kList, std::move(names));
  }
  if (name == "_config_class" && as_string(owner) != nullptr && here_.unit != nullptr) {
    if (Object* type = config_class(*here_.unit, *as_string(owner))) return type;
  }
  const auto* key = given.size() > 1 ? as_string(given[1]) : nullptr;
  if (key == nullptr) return std::nullopt;
  if (name == "_model_class") {
    std::string path = instance != nullptr ? instance->type->unit->file.path : "";
    const std::size_t at = path.rfind("/configuration_");
    Unit* unit = at == std::string::npos ? nullptr : load(path.replace(at, 14, "/modeling"));
    const auto found = unit != nullptr ? global(*unit, *key) : std::nullopt;
    return found.value_or(
        unknown(Risk::kBlocks, concat("the source of `", *key, "` is not at hand")));
  }
  if (name == "getattr") {
    return given.size() == 2 ? attribute(owner, *key)
                             : find_attribute(owner, *key).value_or(given[2]);
  }
  if (name == "hasattr") {
    const auto found = find_attribute(owner, *key);
    if (found && (as_unknown(*found) != nullptr || as_object(*found, Kind::kExternal) != nullptr)) {
      return because_of({*found}, Risk::kData, "");
    }
    return found.has_value();
  }
  if (name == "setattr" && given.size() == 3) {
    set_attribute(owner, *key, given[2]);
    return None();
  }
  if (name == "delattr" && instance != nullptr) {
    std::erase_if(changing(*instance).attributes,
                  [&](const auto& own) { return own.first == *key; });
    return None();
  }
  return std::nullopt;
}

std::optional<Value> Interpreter::call_on_containers(std::string_view name,
                                                     const std::vector<Value>& given) {
  Object* object = as_object(given[0]);
  if (name == "len") {
    if (const auto length = call_special(given[0], "__len__")) return length;
  }
  if (is_one_of(name, {"len", "list", "tuple"})) {
    const Object* known = elements(given[0]);
    if (known == nullptr) return std::nullopt;
    if (name == "len") return std::ssize(known->items);
    return make(name == "list" ? Kind::kList : Kind::kTuple, known->items);
  }
  if (object == nullptr || object->kind == Kind::kInstance) return std::nullopt;
  if (name == "_append") {
    changing(*object).items.push_back(given[1]);
    return None();
  }
  if (name == "_remove") {
    const bool is_dict = object->kind == Kind::kDict;
    const std::int64_t size = std::ssize(object->items);
    std::int64_t at = is_dict ? std::ranges::find(object->keys, given[1]) - object->keys.begin()
                              : as_integer(given[1]).value_or(size);
    if (at < 0) at += size;
    if (at < 0 || at >= size) return std::nullopt;
    changing(*object);
    if (is_dict) object->keys.erase(object->keys.begin() + at);
    object->items.erase(object->items.begin() + at);
    return None();
  }
  return std::nullopt;
}

std::optional<Value> Interpreter::call_on_scalars(std::string_view name,
                                                  const std::vector<Value>& given) {
  const Value& first = given[0];
  const auto* text = as_string(first);
  const auto real = as_real(first);
  if (name == "_unknown") return because_of(given, Risk::kData, text_of(first).value_or("?"));
  if (name == "_is_known") return as_unknown(first) == nullptr;
  if (name == "bool") return truth(first);
  if (name == "str" && text_of(first)) return keep(*text_of(first));
  if (name == "float") return real;
  if (name == "_log" && real > 0) return std::log2(*real);
  if (name == "_search" && text != nullptr && as_string(given[1]) != nullptr) {
    const RE2 pattern(std::string(*text), RE2::Quiet);
    if (pattern.ok()) return RE2::PartialMatch(std::string(*as_string(given[1])), pattern);
  }
  if (name == "int" && given.size() == 1) {
    if (as_integer(first)) return *as_integer(first);
    if (real && std::abs(*real) < kLargestWhole) return static_cast<std::int64_t>(*real);
    std::int64_t number = 0;
    if (text != nullptr && !text->empty() &&
        std::from_chars(text->begin(), text->end(), number).ptr == text->end()) {
      return number;
    }
  }
  if (name == "range" && std::ranges::all_of(given, [](const Value& bound) {
        return as_integer(bound).has_value();
      })) {
    const std::int64_t end = *as_integer(given[given.size() > 1 ? 1 : 0]);
    const std::int64_t stride = given.size() > 2 ? *as_integer(given[2]) : 1;
    std::vector<Value> items;
    for (std::int64_t i = given.size() > 1 ? *as_integer(first) : 0;
         stride > 0 ? i < end : i > end;) {
      spend(4);
      items.emplace_back(i);
      if (__builtin_add_overflow(i, stride, &i)) break;
    }
    return make(Kind::kTuple, std::move(items));
  }
  return std::nullopt;
}

std::optional<bool> Interpreter::is_instance(const Value& value, const Value& type) {
  const Step step(*this);
  if (as_unknown(value) != nullptr || as_object(value, Kind::kExternal) != nullptr) {
    return std::nullopt;
  }
  if (const Object* choices = as_sequence(type)) {
    std::optional<bool> result = false;
    for (const Value& choice : choices->items) {
      const auto is_one = is_instance(value, choice);
      if (is_one == true) return true;
      if (!is_one) result.reset();
    }
    return result;
  }
  const Object* instance = as_object(value, Kind::kInstance);
  if (const Object* wanted = as_object(type, Kind::kClass)) {
    if (instance != nullptr && std::ranges::count(instance->type->lineage, wanted) > 0) return true;
  } else if (const Object* native = as_object(type, Kind::kNative)) {
    const std::string_view own = type_name(value);
    if (native->name == own || (native->name == "int" && own == "bool")) return true;
  } else {
    return std::nullopt;
  }
  return instance != nullptr && instance->type->unseen_base ? std::nullopt : std::optional(false);
}

}  // namespace epweave::trace
