#include "trace/value.h"

#include <cmath>

namespace epweave::trace {
namespace {

constexpr int kDeepestComparison = 16;

std::optional<std::int64_t> checked_power(std::int64_t base, std::int64_t exponent) {
  if (exponent >= 64) return std::nullopt;
  std::int64_t result = 1;
  while (exponent-- > 0) {
    if (__builtin_mul_overflow(result, base, &result)) return std::nullopt;
  }
  return result;
}

std::optional<std::int64_t> on_integers(std::string_view symbol, std::int64_t a, std::int64_t b) {
  std::int64_t result = 0;
  const auto unless = [&](bool overflow) {
    return overflow ? std::nullopt : std::optional(result);
  };
  if (symbol == "+") return unless(__builtin_add_overflow(a, b, &result));
  if (symbol == "-") return unless(__builtin_sub_overflow(a, b, &result));
  if (symbol == "*") return unless(__builtin_mul_overflow(a, b, &result));
  const auto bits = [](std::int64_t number) { return static_cast<std::uint64_t>(number); };
  if (symbol == "&") return static_cast<std::int64_t>(bits(a) & bits(b));
  if (symbol == "|") return static_cast<std::int64_t>(bits(a) | bits(b));
  if (symbol == "^") return static_cast<std::int64_t>(bits(a) ^ bits(b));
  if (symbol == "**") return checked_power(a, b);
  if (symbol == "<<" || symbol == ">>") {
    const auto factor = b < 0 ? std::nullopt : checked_power(2, b);
    return factor ? on_integers(symbol == "<<" ? "*" : "//", a, *factor) : std::nullopt;
  }
  if (b == 0 || a == INT64_MIN) return std::nullopt;
  const bool rounds_down = a % b != 0 && (a < 0) != (b < 0);
  if (symbol == "//") return a / b - (rounds_down ? 1 : 0);
  if (symbol == "%") return a % b + (rounds_down ? b : 0);
  return std::nullopt;
}

std::optional<double> on_reals(std::string_view symbol, double a, double b) {
  if (symbol == "+") return a + b;
  if (symbol == "-") return a - b;
  if (symbol == "*") return a * b;
  if (symbol == "**") return std::pow(a, b);
  if (b == 0) return std::nullopt;
  if (symbol == "/") return a / b;
  if (symbol == "//") return std::round((a - std::fmod(a, b)) / b) - (std::fmod(a, b) * b < 0);
  if (symbol == "%") return std::fmod(a, b) + (std::fmod(a, b) * b < 0 ? b : 0);
  return std::nullopt;
}

}  // namespace

const Value* Object::find(std::string_view attribute) const {
  for (const auto& [key, value] : attributes) {
    if (key == attribute) return &value;
  }
  return nullptr;
}

void Object::set(std::string_view attribute, const Value& value) {
  for (auto& [key, old] : attributes) {
    if (key != attribute) continue;
    old = value;
    return;
  }
  attributes.emplace_back(attribute, value);
}

Object* as_object(const Value& value, Kind kind) {
  Object* object = as_object(value);
  return object != nullptr && object->kind == kind ? object : nullptr;
}

Object* as_sequence(const Value& value) {
  Object* list = as_object(value, Kind::kList);
  return list != nullptr ? list : as_object(value, Kind::kTuple);
}

std::optional<std::int64_t> as_integer(const Value& value) {
  if (const auto* truth = std::get_if<bool>(&value)) return *truth ? 1 : 0;
  if (const auto* integer = std::get_if<std::int64_t>(&value)) return *integer;
  return std::nullopt;
}

std::optional<double> as_real(const Value& value) {
  if (const auto integer = as_integer(value)) return static_cast<double>(*integer);
  if (const auto* real = std::get_if<double>(&value)) return *real;
  return std::nullopt;
}

std::optional<bool> equal(const Value& left, const Value& right, int depth) {
  if (as_unknown(left) != nullptr || as_unknown(right) != nullptr) return std::nullopt;
  if (left == right) return true;
  if (left.index() != right.index() && as_real(left) && as_real(right)) {
    return as_real(left) == as_real(right);
  }
  const Object* a = as_object(left);
  const Object* b = as_object(right);
  const auto is_unseen = [](const Object* object) {
    return object != nullptr && (object->kind == Kind::kExternal || object->unknown_change);
  };
  if (is_unseen(a) || is_unseen(b) || depth > kDeepestComparison) return std::nullopt;
  if (a == nullptr || b == nullptr || a->kind != b->kind) return false;
  if (a->kind == Kind::kNative) return a->name == b->name;
  if (a->kind == Kind::kClass) return false;
  if (as_sequence(left) == nullptr) return std::nullopt;
  if (a->items.size() != b->items.size()) return false;
  for (std::size_t i = 0; i < a->items.size(); ++i) {
    if (const auto same = equal(a->items[i], b->items[i], depth + 1); same != true) return same;
  }
  return true;
}

std::optional<Value> arithmetic(std::string_view symbol, const Value& left, const Value& right) {
  const auto a = as_integer(left);
  const auto b = as_integer(right);
  if (a && b && symbol != "/" && !(symbol == "**" && *b < 0)) return on_integers(symbol, *a, *b);
  if (!as_real(left) || !as_real(right)) return std::nullopt;
  return on_reals(symbol, *as_real(left), *as_real(right));
}

}  // namespace epweave::trace
