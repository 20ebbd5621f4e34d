// Truth, comparisons, arithmetic and subscripts, on values of any kind.

#include <algorithm>

#include "text/strings.h"
#include "trace/interpreter.h"

namespace epweave::trace {
namespace {

bool is_unseen(const Value& value) {
  const Object* object = as_object(value);
  return as_unknown(value) != nullptr ||
         (object != nullptr && (object->kind == Kind::kExternal ||
                                (object->unknown_change && object->kind != Kind::kInstance)));
}

std::optional<bool> negated(std::optional<bool> truth) {
  return truth ? std::optional(!*truth) : std::nullopt;
}

// The position of `wanted`, or the size if it is absent, or nothing if that is not known.
std::optional<std::size_t> position_of(const std::vector<Value>& values, const Value& wanted) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    const auto same = equal(values[i], wanted);
    if (same != false) return same ? std::optional(i) : std::nullopt;
  }
  return values.size();
}

std::optional<std::size_t> checked_index(const Value& key, std::size_t size) {
  auto index = as_integer(key);
  if (index && *index < 0) *index += static_cast<std::int64_t>(size);
  if (!index || *index < 0 || std::cmp_greater_equal(*index, size)) return std::nullopt;
  return *index;
}

}  // namespace

std::optional<bool> Interpreter::truth(const Value& value) {
  if (is_unseen(value)) return std::nullopt;
  if (const auto number = as_real(value)) return *number != 0;
  if (const auto* text = as_string(value)) return !text->empty();
  const Object* object = as_object(value);
  if (object == nullptr) return false;
  if (as_sequence(value) != nullptr || object->kind == Kind::kDict) return !object->items.empty();
  for (const std::string_view name : {"__bool__", "__len__"}) {
    if (const auto answer = call_special(value, name)) return truth(*answer);
  }
  return true;
}

std::optional<bool> Interpreter::compare(std::string_view symbol, const Value& left,
                                         const Value& right) {
  if (symbol == "is not") return negated(compare("is", left, right));
  if (symbol == "not in") return negated(compare("in", left, right));
  if (symbol == "!=") return negated(compare("==", left, right));
  if (symbol == "is") {
    if (as_unknown(left) != nullptr || as_unknown(right) != nullptr) return std::nullopt;
    const Object* external = as_object(left, Kind::kExternal);
    if (external != nullptr && !external->name.starts_with("torch.")) return std::nullopt;
    return left == right;
  }
  if (symbol == "in") {
    if (as_string(left) != nullptr && as_string(right) != nullptr) {
      return as_string(right)->find(*as_string(left)) != std::string_view::npos;
    }
    const Object* known = elements(right);
    if (known == nullptr) return std::nullopt;
    spend(known->items.size() / 8);
    const auto position = position_of(known->items, left);
    return position ? std::optional(*position < known->items.size()) : std::nullopt;
  }
  for (const Value& side : {left, right}) {
    const Object* instance = as_object(side, Kind::kInstance);
    if (instance != nullptr && member(*instance->type, "__eq__") != nullptr) return std::nullopt;
  }
  if (symbol == "==") return equal(left, right);
  std::partial_ordering order = std::partial_ordering::unordered;
  if (as_real(left) && as_real(right)) order = *as_real(left) <=> *as_real(right);
  if (as_string(left) && as_string(right)) order = *as_string(left) <=> *as_string(right);
  if (order == std::partial_ordering::unordered) return std::nullopt;
  return order == 0 ? symbol.ends_with('=') : (order < 0) == symbol.starts_with('<');
}

Value Interpreter::operate(std::string_view symbol, const Value& left, const Value& right) {
  if (const auto number = arithmetic(symbol, left, right)) return *number;
  if (const auto result = call_special(left, "_arithmetic", {right})) return *result;
  if (const auto result = call_special(right, "_arithmetic", {left})) return *result;
  if (symbol == "*" && as_integer(left) && !as_integer(right)) return operate(symbol, right, left);

  const Object* first = is_unseen(left) ? nullptr : as_sequence(left);
  const Object* second = is_unseen(right) ? nullptr : as_sequence(right);
  const auto* text = as_string(left);
  if (symbol == "+" && text != nullptr && as_string(right) != nullptr) {
    spend(text->size() + as_string(right)->size());
    return keep(concat(*text, *as_string(right)));
  }
  if (symbol == "+" && first != nullptr && second != nullptr) {
    std::vector<Value> items = first->items;
    items.insert(items.end(), second->items.begin(), second->items.end());
    return make(first->kind, std::move(items));
  }
  if (symbol == "*" && (first != nullptr || text != nullptr) && as_integer(right)) {
    std::vector<Value> items;
    std::string repeated;
    for (std::int64_t i = 0; i < *as_integer(right); ++i) {
      spend(1 + (first != nullptr ? first->items.size() : text->size()));
      if (first != nullptr) items.insert(items.end(), first->items.begin(), first->items.end());
      if (first == nullptr) repeated += *text;
    }
    return first != nullptr ? Value(make(first->kind, std::move(items))) : keep(repeated);
  }
  if (symbol == "|" && as_object(left, Kind::kDict) != nullptr) {
    return call(attribute(left, "__or__"), {{right}});
  }
  return because_of({left, right}, std::max(risk_of(left), risk_of(right)),
                    concat("the result of `", symbol, "` on these values is not known"));
}

Object* Interpreter::elements(const Value& value) {
  if (is_unseen(value)) return nullptr;
  if (Object* sequence = as_sequence(value)) return sequence;
  if (const Object* dict = as_object(value, Kind::kDict)) return make(Kind::kTuple, dict->keys);
  if (const auto* text = as_string(value)) {
    std::vector<Value> letters;
    letters.reserve(text->size());
    for (std::size_t i = 0; i < text->size(); ++i) letters.emplace_back(text->substr(i, 1));
    return make(Kind::kTuple, std::move(letters));
  }
  const Step step(*this);
  const auto iterated = call_special(value, "__iter__");
  return iterated ? elements(*iterated) : nullptr;
}

Value Interpreter::item(const Value& owner, const Value& key) {
  if (const auto result = call_special(owner, "__getitem__", {key})) return *result;
  const Object* dict = as_object(owner, Kind::kDict);
  if (dict != nullptr && !dict->unknown_change) {
    spend(dict->keys.size() / 8);
    const auto position = position_of(dict->keys, key);
    if (position && *position < dict->keys.size()) return dict->items[*position];
  } else if (const Object* known = as_object(owner, Kind::kInstance) ? nullptr : elements(owner)) {
    if (const auto index = checked_index(key, known->items.size())) return known->items[*index];
  }
  return because_of({owner, key}, risk_of(owner),
                    concat("there is no item `", text_of(key).value_or("?"), "` here"));
}

Value Interpreter::slice(const Value& owner, const std::array<Value, 3>& bounds) {
  const Object* known = as_object(owner, Kind::kInstance) != nullptr ? nullptr : elements(owner);
  const std::int64_t stride = as_integer(bounds[2]).value_or(1);
  if (known == nullptr || stride == 0 || std::ranges::any_of(bounds, [](const Value& bound) {
        return bound != Value() && !as_integer(bound);
      })) {
    return because_of({owner, bounds[0], bounds[1]}, risk_of(owner), "this slice is not known");
  }
  const std::int64_t size = std::ssize(known->items);
  const std::int64_t least = stride > 0 ? 0 : -1;
  const auto limit = [&](const Value& bound, bool at_front) {
    const auto given = as_integer(bound);
    if (!given) return at_front ? least : size + least;
    return std::clamp(*given < 0 ? *given + size : *given, least, size + least);
  };
  std::vector<Value> items;
  const std::int64_t end = limit(bounds[1], stride < 0);
  for (std::int64_t i = limit(bounds[0], stride > 0); stride > 0 ? i < end : i > end;
       i += std::clamp(stride, -size, size)) {
    items.push_back(known->items[static_cast<std::size_t>(i)]);
  }
  if (as_string(owner) == nullptr) return make(known->kind, std::move(items));
  std::string text;
  for (const Value& letter : items) text += *as_string(letter);
  return keep(std::move(text));
}

void Interpreter::set_item(const Value& owner, const Value& key, const Value& value) {
  if (call_special(owner, "__setitem__", {key, value})) return;
  Object* object = as_object(owner);
  if (object == nullptr || !object->can_change()) return set_attribute(owner, "", value);
  spend(object->keys.size() / 8);
  const bool is_dict = object->kind == Kind::kDict;
  const auto position =
      is_dict ? position_of(object->keys, key) : checked_index(key, object->items.size());
  if (!position || is_unseen(key)) {
    return mark_unknown(*object, because_of({key}, risk_of(value), "this item is not known"));
  }
  if (*position == changing(*object).items.size()) {
    object->keys.push_back(key);
    object->items.emplace_back();
  }
  object->items[*position] = value;
}

std::optional<std::string> Interpreter::text_of(const Value& value) {
  if (const auto* text = as_string(value)) return std::string(*text);
  if (const auto* truth = std::get_if<bool>(&value)) return *truth ? "True" : "False";
  if (const auto integer = as_integer(value)) return std::to_string(*integer);
  return value == Value() ? std::optional<std::string>("None") : std::nullopt;
}

}  // namespace epweave::trace
