#include "contract/json.h"

#include <ranges>

#include "contract/error.h"
#include "text/strings.h"

namespace epweave {

const Json* Json::find(std::string_view key) const {
  if (const auto* members = as<Members>()) {
    for (const auto& [name, value] : *members | std::views::reverse) {
      if (name == key) return &value;
    }
  }
  return nullptr;
}

template <typename Type>
const Type& JsonField::typed(std::string_view description) const {
  const Type* value = value_->as<Type>();
  if (value == nullptr) reject(concat("must be ", description));
  return *value;
}

void JsonField::reject(std::string_view complaint) const {
  throw Error(*code_, name_.empty() ? concat("the document ", complaint)
                                    : concat('`', name_, "` ", complaint));
}

void JsonField::expect_format(std::string_view kind, std::int64_t newest) const {
  if (const std::string found = (*this)["kind"].string(); found != kind) {
    reject(concat("is of kind `", found, "`, not `", kind, '`'));
  }
  if (const std::int64_t format = (*this)["format"].integer(1); format > newest) {
    throw Error(codes::kNewerFile,
                concat("this file has format ", format, ", and this epweave reads ", newest));
  }
}

bool JsonField::has(std::string_view key) const {
  const Json* found = value_->find(key);
  return found != nullptr && !found->is_null();
}

JsonField JsonField::operator[](std::string_view key) const {
  typed<Json::Members>("an object");
  const Json* found = value_->find(key);
  if (found == nullptr) reject(concat("has no `", key, '`'));
  return {*found, *code_, concat(name_, name_.empty() ? "" : ".", key)};
}

std::vector<JsonField> JsonField::items() const {
  std::vector<JsonField> fields;
  for (const Json& item : typed<Json::Array>("a list")) {
    fields.emplace_back(item, *code_, concat(name_, '[', fields.size(), ']'));
  }
  return fields;
}

std::vector<std::pair<std::string, JsonField>> JsonField::members() const {
  std::vector<std::pair<std::string, JsonField>> fields;
  for (const auto& [key, value] : typed<Json::Members>("an object")) {
    fields.emplace_back(key,
                        JsonField(value, *code_, concat(name_, name_.empty() ? "" : ".", key)));
  }
  return fields;
}

std::int64_t JsonField::integer(std::int64_t least, std::int64_t most) const {
  const auto value = typed<std::int64_t>("a whole number");
  if (value < least) reject(concat("must be at least ", least, ", not ", value));
  if (value > most) reject(concat("must be at most ", most, ", not ", value));
  return value;
}

double JsonField::number() const {
  const auto* whole = value_->as<std::int64_t>();
  return whole != nullptr ? static_cast<double>(*whole) : typed<double>("a number");
}

bool JsonField::boolean() const { return typed<bool>("true or false"); }

const std::string& JsonField::string() const { return typed<std::string>("a string"); }

std::vector<std::string> JsonField::strings() const {
  std::vector<std::string> values;
  for (const JsonField& item : items()) values.push_back(item.string());
  return values;
}

}  // namespace epweave
