#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "plan/planner.h"

namespace epweave {

// The summary and the ranked table. `names_are_real` is false for a model made up from its config.
std::string planning_text(const Planning& planning, const ModelSizes& model, bool names_are_real);
// Why the plan does not fit.
std::string shortfall_text(const Planning& planning);
inline constexpr std::string_view kOnlySharded =
    "fits only with --shard-dense --shard-experts, so train with FSDP2 or epweave.fully_shard";

std::string format_bytes(std::int64_t bytes);
// "80GiB", "1.5 TB" or a plain number of bytes.
std::optional<std::int64_t> parse_bytes(std::string_view text);

}  // namespace epweave
