#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/lines.h"

namespace epweave {

template <typename Value>
struct Setting {
  Value value;
  Location location;
};

// Typed access to one TOML table. A key that is absent gives nothing; a syntax error, an unknown
// key or a value of the wrong type throws a located Error.
class SettingsTable {
 public:
  static SettingsTable parse(std::string_view text);

  // Rejects any other key, suggesting the one that was probably meant.
  void allow_keys(const std::vector<std::string>& keys) const;

  [[nodiscard]] std::vector<std::string> keys() const;
  [[nodiscard]] bool has_table(std::string_view key) const;
  [[nodiscard]] Location location() const;
  [[nodiscard]] std::optional<Location> location_of(std::string_view key) const;
  // For bool, std::int64_t and std::string.
  template <typename Value>
  [[nodiscard]] std::optional<Setting<Value>> value(std::string_view key) const;
  [[nodiscard]] std::vector<Setting<std::string>> strings(std::string_view key) const;
  [[nodiscard]] std::optional<SettingsTable> table(std::string_view key) const;
  [[nodiscard]] std::vector<SettingsTable> tables(std::string_view key) const;

 private:
  struct Node;
  explicit SettingsTable(Node node);

  std::shared_ptr<const Node> node_;
};

}  // namespace epweave
