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
  visit("dtype", settings.dtype...);
  visit("inference", settings.inference...);
  visit("shard_dense", settings.shard_dense...);
}

void read(const SettingsTable& table, std::string_view key, std::optional<std::int64_t>& target) {
  const auto size = table.value<std::int64_t>(key);
  if (size && size->value < 1) {
    throw Error(codes::kBadSettings, concat('`', key, "` must be at least 1"), size->location);
  }
  if (size) target = size->value;
}

template <typename Value>
void read(const SettingsTable& table, std::string_view key, Value& target) {
  if (const auto setting = table.value<Value>(key)) target = setting->value;
}

}  // namespace

void ParallelSettings::fill_from(const ParallelSettings& other) {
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
  if (const auto at = table->location_of("dtype");
      at && std::ranges::count(planned_dtypes(), parallel.dtype) == 0) {
    throw Error(codes::kBadSettings,
                concat("unknown dtype `", parallel.dtype, "`; ",
                       suggestion(parallel.dtype, planned_dtypes())),
                *at);
  }
  return parallel;
}

}  // namespace epweave
