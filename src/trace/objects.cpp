// Attributes, classes' members, and copies.

#include <algorithm>

#include "text/strings.h"
#include "trace/interpreter.h"

namespace epweave::trace {
namespace {

constexpr std::size_t kWorkOfAnObject = 8;

// The library class that holds the methods of a built-in type.
std::string_view methods_of(const Value& value) {
  if (as_string(value) != nullptr) return "_StringMethods";
  if (as_sequence(value) != nullptr) return "_ListMethods";
  return as_object(value, Kind::kDict) != nullptr ? "_DictMethods" : "";
}

// A transformers config keeps some attributes under other names.
std::string_view stored_name(const Value* attribute_map, std::string_view name) {
  const Object* map = attribute_map == nullptr ? nullptr : as_object(*attribute_map, Kind::kDict);
  for (std::size_t i = 0; map != nullptr && i < map->keys.size(); ++i) {
    const auto* stored = as_string(map->items[i]);
    if (map->keys[i] == Value(name) && stored != nullptr) return *stored;
  }
  return name;
}

}  // namespace

Object* Interpreter::make(Kind kind, std::vector<Value> items) {
  spend(kWorkOfAnObject + items.size());
  Object& object = objects_.emplace_back();
  object.kind = kind;
  object.birth = at_top_level_ && journals_.empty() ? 0 : objects_.size();
  object.items = std::move(items);
  return &object;
}

Value Interpreter::from_json(const JsonField& json) {
  if (json.is_list()) {
    Object* list = make(Kind::kList);
    for (const JsonField& element : json.items()) list->items.push_back(from_json(element));
    return list;
  }
  if (json.is_object()) {
    Object* dict = make(Kind::kDict);
    for (const auto& [key, value] : json.members()) {
      dict->keys.emplace_back(keep(key));
      dict->items.push_back(from_json(value));
    }
    return dict;
  }
  const Value value = std::visit([](auto scalar) { return Value(scalar); }, json.scalar());
  const std::string_view* text = as_string(value);
  return text == nullptr ? value : keep(std::string(*text));
}

bool Interpreter::derives_from(const Object& type, std::string_view library_name,
                               std::string_view base) {
  return std::ranges::any_of(type.lineage, [&](const Object* ancestor) {
    return ancestor->name == base && ancestor->unit == &library(library_name);
  });
}

const Value* Interpreter::member(const Object& type, std::string_view name, const Object* after) {
  for (const Object* base : type.lineage) {
    if (after != nullptr) {
      if (base == after) after = nullptr;
    } else if (const Value* value = base->find(name)) {
      return value;
    }
  }
  return nullptr;
}

Value Interpreter::bind(const Value& member, const Value& instance, Object& type) {
  const Object* function = as_object(member, Kind::kFunction);
  if (function == nullptr || function->binding == Binding::kStatic) return member;
  if (function->binding != Binding::kClass && instance == Value(&type)) return member;
  Object* bound = make(Kind::kFunction);
  bound->name = function->name;
  bound->type = function->type;
  bound->outer = function->outer;
  bound->unit = function->unit;
  bound->node = function->node;
  bound->receiver = function->binding == Binding::kClass ? Value(&type) : instance;
  return function->binding == Binding::kProperty ? call(bound, {}) : bound;
}

std::optional<Value> Interpreter::instance_attribute(Object& instance, std::string_view name) {
  materialized(instance);
  Object& type = *instance.type;
  if (name == "__class__") return &type;
  name = stored_name(member(type, "attribute_map"), name);
  if (const Value* own = instance.find(name)) return *own;
  const Value* inherited = member(type, name);
  if (inherited != nullptr &&
      (!instance.unknown_change || as_object(*inherited, Kind::kFunction))) {
    return bind(*inherited, &instance, type);
  }
  if (instance.unknown_change) return *instance.unknown_change;
  if (type.unseen_base) return *type.unseen_base;
  try {
    return call_special(&instance, "__getattr__", {name});
  } catch (const Raised&) {
    return std::nullopt;
  }
}

std::optional<Value> Interpreter::find_attribute(const Value& owner, std::string_view name) {
  if (as_unknown(owner) != nullptr) return owner;
  if (const std::string_view holder = methods_of(owner); !holder.empty()) {
    Object& type = *as_object(*global(library("builtins"), holder));
    if (const Value* method = type.find(name)) return bind(*method, owner, type);
    // It may be a method that changes the container.
    const Unknown result = unknown(risk_of(owner), concat('`', name, "` cannot be followed"));
    if (Object* container = as_object(owner)) mark_unknown(*container, result);
    return result;
  }
  Object* object = as_object(owner);
  if (object == nullptr) return std::nullopt;
  switch (object->kind) {
    case Kind::kInstance:
      return instance_attribute(*object, name);
    case Kind::kClass:
      if (name == "__name__") return object->name;
      if (const Value* value = member(*object, name)) return bind(*value, owner, *object);
      return object->unseen_base;
    case Kind::kSuper: {
      Object* self = as_object(*object->receiver);
      Object& type = self->kind == Kind::kClass ? *self : *self->type;
      const Value* value = member(type, name, object->type);
      if (value != nullptr) return bind(*value, self, type);
      if (type.unseen_base) {
        Object* unseen = make(Kind::kExternal);
        unseen->name = keep(concat("unseen.the base class of ", type.name));
        unseen->receiver = self;
        return unseen;
      }
      return name == "__init__" ? global(library("builtins"), "_nothing") : std::nullopt;
    }
    case Kind::kSourceModule:
    case Kind::kExternal:
      return module_member(*object, name);
    default:
      return unknown(risk_of(owner), concat('`', name, "` cannot be followed"));
  }
}

Value Interpreter::attribute(const Value& owner, std::string_view name) {
  if (const auto value = find_attribute(owner, name)) return *value;
  const Object* instance = as_object(owner, Kind::kInstance);
  return unknown(Risk::kData, concat(instance != nullptr ? instance->type->name : "this value",
                                     " has no `", name, '`'));
}

void Interpreter::set_attribute(const Value& owner, std::string_view name, const Value& value) {
  Object* object = as_object(owner);
  if (object == nullptr || !(object->kind == Kind::kInstance || object->kind == Kind::kClass)) {
    // An unknown owner could be any module of the tree, and gain or lose a member.
    if (risk_of(value) > risk_of(owner) || risk_of(value) == Risk::kBlocks ||
        (value == Value() && as_unknown(owner) != nullptr)) {
      throw Unfollowed{because_of({owner}, Risk::kData, "this cannot be followed").reason};
    }
    return;
  }
  if (object->kind == Kind::kInstance) {
    name = stored_name(member(*object->type, "attribute_map"), name);
    const Value* declared = member(*object->type, name);
    const Object* getter = declared == nullptr ? nullptr : as_object(*declared, Kind::kFunction);
    if (getter != nullptr && getter->binding == Binding::kProperty) {
      call_special(owner, concat(name, ".setter"), {value});
      return;
    }
  }
  changing(*object).set(name, value);
}

std::optional<Value> Interpreter::call_special(const Value& owner, std::string_view name,
                                               std::vector<Value> arguments) {
  Object* instance = as_object(owner, Kind::kInstance);
  const Value* method = instance == nullptr ? nullptr : member(*instance->type, name);
  if (method == nullptr) return std::nullopt;
  return call(bind(*method, owner, *instance->type), {std::move(arguments)});
}

Value Interpreter::clone(const Value& value, std::size_t from_birth,
                         std::map<Object*, Object*>& clones) {
  Object* original = as_object(value);
  if (original == nullptr || !original->can_change() || original->birth < from_birth) return value;
  if (const auto known = clones.find(original); known != clones.end()) return known->second;
  const Step step(*this);
  spend(original->items.size() + original->attributes.size());
  Object* copy = clones[original] = make(original->kind);
  const std::size_t birth = copy->birth;
  *copy = *original;
  copy->birth = birth;
  for (auto& attribute : copy->attributes) {
    attribute.second = clone(attribute.second, from_birth, clones);
  }
  for (Value& held : copy->items) held = clone(held, from_birth, clones);
  return copy;
}

Object& Interpreter::materialized(Object& instance) {
  Object* prototype = std::exchange(instance.prototype, nullptr);
  if (prototype == nullptr) return instance;
  std::map<Object*, Object*> clones{{prototype, &instance}};
  for (const auto& [name, value] : prototype->attributes) {
    instance.attributes.emplace_back(name, clone(value, instance.private_from, clones));
  }
  instance.unknown_change = prototype->unknown_change;
  // The parts are as old as the whole, so a path that changes one can be taken back.
  for (const auto& cloned : clones) cloned.second->birth = instance.birth;
  return instance;
}

}  // namespace epweave::trace
