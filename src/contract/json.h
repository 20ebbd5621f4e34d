#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "contract/finding.h"

namespace epweave {

// A JSON value that keeps its keys in order. It spares all files but one from compiling nlohmann.
class Json {
 public:
  using Array = std::vector<Json>;
  using Members = std::vector<std::pair<std::string, Json>>;

  Json() = default;
  // NOLINTBEGIN(google-explicit-constructor): documents are written as nested braces.
  Json(bool value) : data_(value) {}
  Json(std::integral auto value) : data_(static_cast<std::int64_t>(value)) {}
  Json(double value) : data_(value) {}
  Json(const char* value) : data_(std::string(value)) {}
  Json(std::string_view value) : data_(std::string(value)) {}
  Json(std::string value) : data_(std::move(value)) {}
  Json(Array value) : data_(std::move(value)) {}
  Json(Members value) : data_(std::move(value)) {}
  template <typename Item>
  Json(const std::vector<Item>& items) : data_(Array(items.begin(), items.end())) {}
  // NOLINTEND(google-explicit-constructor)

  // Throws Error with `code` and the place of the mistake.
  static Json parse(std::string_view text, const Code& code);
  // Indented, with a final newline. Bytes that are not UTF-8 become U+FFFD.
  [[nodiscard]] std::string dump() const;

  template <typename Type>
  [[nodiscard]] const Type* as() const {
    return std::get_if<Type>(&data_);
  }
  [[nodiscard]] bool is_null() const { return data_.index() == 0; }
  // Null if this is no object or lacks the key. As in Python, the last of a repeated key counts.
  [[nodiscard]] const Json* find(std::string_view key) const;

 private:
  friend class JsonBuilder;
  std::variant<std::monostate, bool, std::int64_t, double, std::string, Array, Members> data_;
};

// Checked access to part of a document. A wrong type throws Error, naming the part.
class JsonField {
 public:
  JsonField(const Json& value, const Code& code, std::string name = {})
      : value_(&value), code_(&code), name_(std::move(name)) {}

  // Checks `kind`, and that `format` is not above `newest`.
  void expect_format(std::string_view kind, std::int64_t newest) const;

  [[nodiscard]] bool has(std::string_view key) const;  // With a value other than null.
  [[nodiscard]] JsonField operator[](std::string_view key) const;
  [[nodiscard]] std::vector<JsonField> items() const;
  [[nodiscard]] std::vector<std::pair<std::string, JsonField>> members() const;
  [[nodiscard]] std::int64_t integer(std::int64_t least = 0, std::int64_t most = INT64_MAX) const;
  [[nodiscard]] double number() const;
  [[nodiscard]] bool boolean() const;
  [[nodiscard]] const std::string& string() const;
  [[nodiscard]] std::vector<std::string> strings() const;

  [[noreturn]] void reject(std::string_view complaint) const;

 private:
  template <typename Type>
  const Type& typed(std::string_view description) const;

  const Json* value_;
  const Code* code_;
  std::string name_;
};

}  // namespace epweave
