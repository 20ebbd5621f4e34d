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

void ModelKeys::check(const JsonField& config) const {
  if (!config.is_object()) config.reject("must be an object");
  for (const JsonField& scope : scopes(config)) {
    for (const std::string_view quantity : {"experts", "top_k", "hidden_size", "layers"}) {
      for (const std::string& name : names(quantity)) {
        // Some configs give a value for each layer.
        const auto value = scope.find(name);
        if (value && !value->is_list()) std::ignore = value->integer(0, kMostExperts);
      }
    }
  }
}

std::vector<JsonField> ModelKeys::scopes(const JsonField& config) const {
  const auto counts_experts = [&](const JsonField& scope) {
    return std::ranges::any_of(names("experts"),
                               [&](const std::string& name) { return scope.has(name); });
  };
  if (counts_experts(config)) return {config};
  std::vector<JsonField> parts;
  for (const std::string& name : names("text_configs")) {
    if (const auto part = config.find(name)) parts.push_back(*part);
  }
  for (const auto& [name, part] : config.members()) {
    if (part.is_object() && !means("text_configs", name)) parts.push_back(part);
  }
  for (const JsonField& part : parts) {
    if (!part.is_object()) continue;
    std::vector<JsonField> found = scopes(part);
    if (!counts_experts(found.front())) continue;
    found.push_back(config);
    return found;
  }
  return {config};
}

std::int64_t ModelKeys::find(const JsonField& config, std::string_view quantity) const {
  const bool is_pretrained = config.has("model_type");
  for (const JsonField& scope : scopes(config)) {
    for (const std::string& name : names(quantity)) {
      if (is_pretrained && means("not_in_pretrained_configs", name)) continue;
      const auto field = scope.find(name);
      const JsonField::Scalar value = field ? field->scalar() : JsonField::Scalar();
      const auto* number = std::get_if<std::int64_t>(&value);
      if (number != nullptr && *number > 0) return *number;
    }
  }
  return 0;
}

Dimensions dimensions_of(const std::function<std::int64_t(std::string_view)>& find) {
  const auto size = [&](std::string_view quantity) {
    return std::min<std::int64_t>(find(quantity), INT32_MAX);
  };
  Dimensions found{size("heads"), size("key_value_heads"), 0, size("vocabulary")};
  if (found.heads == 0) return found;
  if (found.key_value_heads == 0) found.key_value_heads = found.heads;
  const std::int64_t head =
      size("head_size") > 0 ? size("head_size") : size("hidden_size") / found.heads;
  const std::int64_t latent = size("latent_cache_size");
  found.cached_width =
      latent > 0 ? latent + size("rotary_cache_size") : 2 * found.key_value_heads * head;
  return found;
}

}  // namespace epweave
