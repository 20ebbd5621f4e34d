#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "contract/json.h"
#include "plan/model_tree.h"

namespace epweave {

// rules/plan/keys.toml: for each quantity, the names that configs give it.
class ModelKeys {
 public:
  using Aliases = std::map<std::string, std::vector<std::string>, std::less<>>;

  explicit ModelKeys(Aliases aliases) : aliases_(std::move(aliases)) {}

  [[nodiscard]] const Aliases& all() const { return aliases_; }
  [[nodiscard]] const std::vector<std::string>& names(std::string_view quantity) const;
  [[nodiscard]] bool means(std::string_view quantity, std::string_view name) const;

  // Throws Error unless the config is an object whose main sizes are usable.
  void check(const JsonField& config) const;
  // The configs from the one that counts the experts outward to the whole.
  [[nodiscard]] std::vector<JsonField> scopes(const JsonField& config) const;
  // Zero if none of the scopes has it.
  [[nodiscard]] std::int64_t find(const JsonField& config, std::string_view quantity) const;

 private:
  Aliases aliases_;
};

// `find` gives the value of a quantity, or zero.
Dimensions dimensions_of(const std::function<std::int64_t(std::string_view)>& find);

}  // namespace epweave
