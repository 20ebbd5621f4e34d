#include "cli/settings/parallel_settings.h"

#include "contract/error.h"
#include "plan/report.h"
#include "text/strings.h"
#include "text/suggest.h"

namespace epweave {
namespace {

// Calls `visit` with each key and the matching member of each of the settings.
void for_each_key(const auto& visit, auto&... settings) {
  visit("world_size", settings.layout.world_size...);
  visit("ep", settings.layout.ep...);
  visit("tp", settings.layout.tp...);
  visit("cp", settings.layout.cp...);
  visit("pp", settings.layout.pp...);
  visit("dp", settings.layout.dp...);
  visit("sequence_parallel", settings.layout.sequence_parallel...);
  visit("loss_parallel", settings.layout.loss_parallel...);
  visit("memory", settings.memory...);
  visit("gpus_per_node", settings.gpus_per_node...);
  visit("tokens", settings.tokens...);
  visit("sequence_length", settings.sequence_length...);
  visit("cached_tokens", settings.cached_tokens...);
  visit("dtype", settings.dtype...);
  visit("precision", settings.precision...);
  visit("recompute", settings.recompute...);
  visit("optimizer", settings.optimizer...);
  visit("lora_rank", settings.lora_rank...);
  visit("quantize_experts", settings.quantize_experts...);
  visit("reference_model", settings.reference_model...);
  visit("attention", settings.attention...);
  visit("accumulate", settings.accumulate...);
  visit("inference", settings.inference...);
  visit("shard_dense", settings.shard_dense...);
  visit("shard_experts", settings.shard_experts...);
}

void read(const SettingsTable& table, std::string_view key, std::optional<std::int64_t>& target) {
  const auto size = table.value<std::int64_t>(key);
  if (size && size->value < 1) {
    throw Error(codes::kBadSettings, concat('`', key, "` must be at least 1"), size->location);
  }
  if (size) target = size->value;
}

void read(const SettingsTable& table, std::string_view key, bool& target) {
  if (const auto setting = table.value<bool>(key)) target = setting->value;
}

void read(const SettingsTable& table, std::string_view key, std::string& target) {
  const auto setting = table.value<std::string>(key);
  if (!setting) return;
  target = setting->value;
  const std::vector<std::string> choices = planning_choices(key);
  if (choices.empty() || std::ranges::count(choices, target) > 0) return;
  throw Error(codes::kBadSettings,
              concat("unknown ", key, " `", target, "`; ", suggestion(target, choices)),
              *table.location_of(key));
}

}  // namespace

std::vector<std::string> planning_choices(std::string_view key) {
  if (key == "dtype") return {"float64", "float32", "bfloat16", "float16"};
  if (key == "precision") return {"bf16", "mixed", "fp32"};
  if (key == "recompute") return {"none", "full"};
  if (key == "optimizer") return {"adamw", "adamw-fused", "adamw-8bit", "sgd"};
  if (key == "quantize_experts") return {"auto", "nf4", "fp4", "mxfp4", "fp8"};
  if (key == "attention") return {"fused", "eager"};
  return {};
}

void ParallelSettings::fill_from(ParallelSettings other) {
  // Each of these two sets the weights' dtype, so either overrides both.
  if (!dtype.empty() || !precision.empty()) other.dtype = other.precision = "";
  for_each_key(
      []<typename Value>(std::string_view, Value& own, const Value& fallback) {
        if (own == Value()) own = fallback;
      },
      *this, other);
}

std::optional<ParallelSettings> read_parallel_settings(const SettingsTable& settings) {
  const std::optional<SettingsTable> table = settings.table("parallel");
  if (!table) return std::nullopt;
  ParallelSettings parallel;
  std::vector<std::string> keys;
  for_each_key([&](const char* key, const auto&) { keys.emplace_back(key); }, parallel);
  table->allow_keys(keys);
  for_each_key([&](const char* key, auto& target) { read(*table, key, target); }, parallel);
  if (const auto at = table->location_of("memory"); at && !parse_bytes(parallel.memory)) {
    throw Error(codes::kBadSettings, R"(`memory` must be a size, such as "80GiB")", *at);
  }
  return parallel;
}

}  // namespace epweave
