#include "plan/model_keys.h"

#include <algorithm>

#include "contract/error.h"
#include "plan/plan.h"

namespace epweave {

const std::vector<std::string>& ModelKeys::names(std::string_view quantity) const {
  return aliases_.at(std::string(quantity));
}

bool ModelKeys::means(std::string_view quantity, std::string_view name) const {
  return std::ranges::count(names(quantity), name) > 0;
}

void ModelKeys::check(const Json& config) const {
  if (config.as<Json::Members>() == nullptr) {
    JsonField(config, codes::kBadConfig).reject("must be an object");
  }
  for (const Json* scope : scopes(config)) {
    const JsonField field(*scope, codes::kBadConfig);
    for (const std::string_view quantity : {"experts", "top_k", "hidden_size", "layers"}) {
      for (const std::string& name : names(quantity)) {
        // Some configs give a value for each layer.
        if (!field.has(name) || scope->find(name)->as<Json::Array>() != nullptr) continue;
        std::ignore = field[name].integer(0, kMostExperts);
      }
    }
  }
}

std::vector<const Json*> ModelKeys::scopes(const Json& config) const {
  const auto counts_experts = [&](const Json& scope) {
    return std::ranges::any_of(
        names("experts"), [&](const std::string& name) { return scope.find(name) != nullptr; });
  };
  std::vector<const Json*> parts;
  for (const std::string& name : names("text_configs")) parts.push_back(config.find(name));
  if (const auto* members = config.as<Json::Members>()) {
    for (const auto& [name, part] : *members) {
      if (!means("text_configs", name)) parts.push_back(&part);
    }
  }
  std::vector<const Json*> found;
  for (const Json* part : counts_experts(config) ? std::vector<const Json*>() : parts) {
    if (part == nullptr) continue;
    found = scopes(*part);
    if (counts_experts(*found.front())) break;
    found.clear();
  }
  found.push_back(&config);
  return found;
}

std::int64_t ModelKeys::find(const Json& config, std::string_view quantity) const {
  for (const Json* scope : scopes(config)) {
    for (const std::string& name : names(quantity)) {
      if (config.find("model_type") != nullptr && means("not_in_pretrained_configs", name))
        continue;
      const Json* value = scope->find(name);
      const auto* number = value == nullptr ? nullptr : value->as<std::int64_t>();
      if (number != nullptr && *number > 0) return *number;
    }
  }
  return 0;
}

}  // namespace epweave
