#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "syntax/tree.h"

// The values of the small Python that builds a model's module tree without running it.
namespace epweave::trace {

struct Object;
struct Unit;

// The most that a value could hold, when the source does not show what it is.
enum class Risk : std::uint8_t { kData, kWeights, kBlocks };

struct Reason {
  const Unit* unit = nullptr;
  std::size_t offset = 0;
  std::string text;
};

struct Unknown {
  Risk risk = Risk::kData;
  const Reason* reason = nullptr;

  bool operator==(const Unknown&) const = default;
};

using None = std::monostate;
using Value = std::variant<None, bool, std::int64_t, double, std::string_view, Object*, Unknown>;
using Attributes = std::vector<std::pair<std::string_view, Value>>;

enum class Kind : std::uint8_t {
  // These can change.
  kFrame,
  kList,
  kTuple,
  kDict,
  kInstance,
  // These stay as they were made.
  kClass,
  kFunction,
  kNative,
  kSourceModule,
  kExternal,  // An imported name whose source is not at hand. `name` is its dotted path.
  kSuper,
};

enum class Binding : std::uint8_t { kPlain, kProperty, kStatic, kClass };

struct Object {
  Kind kind = Kind::kInstance;
  std::size_t birth = 0;  // Later objects have higher numbers. Zero for a file's globals.
  std::string_view name;

  Attributes attributes;
  std::vector<Value> items;  // Also a dict's values, and the names of a class's annotated fields.
  std::vector<Value> keys;
  std::optional<Unknown>
      unknown_change;  // Something that could not be followed may have changed it.

  Object* type = nullptr;
  // The frame around a frame, function or class. The config that an instance was built from.
  Object* outer = nullptr;
  Unit* unit = nullptr;
  const Node* node = nullptr;
  std::optional<Value> receiver;
  Binding binding = Binding::kPlain;

  std::vector<Object*> lineage;         // A class's method resolution order.
  std::optional<Unknown> unseen_base;   // A class may have members that we cannot see.
  std::optional<Risk> risk_of_calling;  // Remembered for a class or function.
  bool is_dataclass = false;

  // An instance that equals this one, and takes its own copy of it when first looked into.
  Object* prototype = nullptr;
  // Objects of a prototype that are at least this young belong to it alone.
  std::size_t private_from = 0;

  [[nodiscard]] const Value* find(std::string_view attribute) const;
  void set(std::string_view attribute, const Value& value);
  [[nodiscard]] bool can_change() const { return kind <= Kind::kInstance; }
};

struct Arguments {
  std::vector<Value> positional;
  Attributes keywords = {};
  std::optional<Unknown> unseen = {};  // From unpacking an unknown value.
};

inline const Unknown* as_unknown(const Value& value) { return std::get_if<Unknown>(&value); }
inline const std::string_view* as_string(const Value& value) {
  return std::get_if<std::string_view>(&value);
}
inline Object* as_object(const Value& value) {
  Object* const* object = std::get_if<Object*>(&value);
  return object == nullptr ? nullptr : *object;
}
Object* as_object(const Value& value, Kind kind);
Object* as_sequence(const Value& value);
std::optional<std::int64_t> as_integer(const Value& value);
std::optional<double> as_real(const Value& value);

// Python's `==`, or nothing if that is not known.
std::optional<bool> equal(const Value& left, const Value& right, int depth = 0);
// Python's binary operators on numbers, or nothing if it raises or overflows.
std::optional<Value> arithmetic(std::string_view symbol, const Value& left, const Value& right);

}  // namespace epweave::trace
