#include "cli/settings/settings_table.h"

#include <algorithm>

#include "contract/error.h"
#include "contract/toml.h"
#include "text/strings.h"
#include "text/suggest.h"

namespace epweave {
namespace {

Location start_of(const toml::source_region& region) {
  return {.line = region.begin.line, .column = region.begin.column};
}

template <typename Type>
const auto& expect_type(const toml::node& node, std::string_view key, std::string_view wanted) {
  const auto* typed = node.as<Type>();
  if (typed == nullptr) {
    throw Error(codes::kBadSettings, concat('`', key, "` must be ", wanted),
                start_of(node.source()));
  }
  return *typed;
}

template <typename Value>
constexpr std::string_view kTypeName = "a string";
template <>
constexpr std::string_view kTypeName<bool> = "true or false";
template <>
constexpr std::string_view kTypeName<std::int64_t> = "a whole number";

}  // namespace

struct SettingsTable::Node {
  std::shared_ptr<const toml::table> document;
  const toml::table* table;
};

SettingsTable::SettingsTable(Node node) : node_(std::make_shared<Node>(std::move(node))) {}

SettingsTable SettingsTable::parse(std::string_view text) {
  const auto document = std::make_shared<const toml::table>(parse_toml(text, codes::kBadSettings));
  return SettingsTable({document, document.get()});
}

void SettingsTable::allow_keys(const std::vector<std::string>& keys) const {
  for (const auto& [key, value] : *node_->table) {
    if (std::ranges::find(keys, key.str()) != keys.end()) continue;
    throw Error(codes::kBadSettings,
                concat("unknown key `", key.str(), "`; ", suggestion(key.str(), keys)),
                start_of(key.source()));
  }
}

std::vector<std::string> SettingsTable::keys() const {
  std::vector<std::string> keys;
  for (const auto& [key, value] : *node_->table) keys.emplace_back(key.str());
  return keys;
}

bool SettingsTable::has_table(std::string_view key) const {
  return (*node_->table)[key].is_table();
}

Location SettingsTable::location() const { return start_of(node_->table->source()); }

std::optional<Location> SettingsTable::location_of(std::string_view key) const {
  const toml::node* node = node_->table->get(key);
  if (node == nullptr) return std::nullopt;
  return start_of(node->source());
}

template <typename Value>
std::optional<Setting<Value>> SettingsTable::value(std::string_view key) const {
  const toml::node* node = node_->table->get(key);
  if (node == nullptr) return std::nullopt;
  return Setting<Value>{expect_type<Value>(*node, key, kTypeName<Value>).get(),
                        start_of(node->source())};
}

template std::optional<Setting<bool>> SettingsTable::value(std::string_view) const;
template std::optional<Setting<std::int64_t>> SettingsTable::value(std::string_view) const;
template std::optional<Setting<std::string>> SettingsTable::value(std::string_view) const;

std::vector<Setting<std::string>> SettingsTable::strings(std::string_view key) const {
  constexpr std::string_view kWanted = R"(a list of strings, such as ["a", "b"])";
  std::vector<Setting<std::string>> strings;
  if (const toml::node* node = node_->table->get(key)) {
    for (const toml::node& item : expect_type<toml::array>(*node, key, kWanted)) {
      strings.push_back(
          {expect_type<std::string>(item, key, kWanted).get(), start_of(item.source())});
    }
  }
  return strings;
}

std::optional<SettingsTable> SettingsTable::table(std::string_view key) const {
  const toml::node* node = node_->table->get(key);
  if (node == nullptr) return std::nullopt;
  return SettingsTable({node_->document, &expect_type<toml::table>(*node, key, "a table")});
}

std::vector<SettingsTable> SettingsTable::tables(std::string_view key) const {
  constexpr std::string_view kWanted = "a list of tables, each under a [[double-bracket]] header";
  std::vector<SettingsTable> tables;
  if (const toml::node* node = node_->table->get(key)) {
    for (const toml::node& item : expect_type<toml::array>(*node, key, kWanted)) {
      tables.push_back(
          SettingsTable({node_->document, &expect_type<toml::table>(item, key, kWanted)}));
    }
  }
  return tables;
}

}  // namespace epweave
