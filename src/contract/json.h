#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "contract/finding.h"

namespace epweave {

// Only code that builds a document needs <nlohmann/json.hpp>, which is slow to compile.
using Json = nlohmann::ordered_json;

inline constexpr std::size_t kMostJsonValues = 2'000'000;

// Checked access to part of a document, which it keeps alive. A wrong type throws Error, naming
// the part.
class JsonField {
 public:
  using Scalar = std::variant<std::monostate, bool, std::int64_t, double, std::string_view>;

  // Checks `kind`, and that `format` is not above `newest`.
  void expect_format(std::string_view kind, std::int64_t newest) const;

  [[nodiscard]] bool is_null() const;
  [[nodiscard]] bool is_list() const;
  [[nodiscard]] bool is_object() const;
  [[nodiscard]] Scalar scalar() const;  // Empty for null, a list or an object.

  // Nothing if this is no object, or the key is missing or null. It takes a pass over the keys.
  [[nodiscard]] std::optional<JsonField> find(std::string_view key) const;
  [[nodiscard]] bool has(std::string_view key) const { return find(key).has_value(); }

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
  friend JsonField parse_json(std::string_view text, const Code& code);

  JsonField(std::shared_ptr<const Json> root, const Json& value, const Code& code)
      : root_(std::move(root)), value_(&value), code_(&code) {}

  std::shared_ptr<const Json> root_;
  const Json* value_;
  const Code* code_;
};

// Throws Error with `code`: for a mistake, with its place, and for too many or too deep values.
// As in Python, the last of a repeated key counts.
JsonField parse_json(std::string_view text, const Code& code);

// Indented, with each list of scalars on one line, and a final newline. Bytes that are not UTF-8
// become U+FFFD.
std::string dump_json(const Json& document);

}  // namespace epweave
