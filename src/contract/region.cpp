#include "contract/region.h"

#include <array>

namespace epweave {
namespace {

constexpr std::array<std::string_view, 8> kKindNames = {"routed", "sorted", "dense",   "loop",
                                                        "inline", "region", "generic", "gather"};
constexpr std::array<std::string_view, 7> kStateNames = {"new",      "current", "stale",  "edited",
                                                         "obsolete", "refused", "skipped"};

}  // namespace

std::string_view name_of(RegionKind kind) { return kKindNames.at(static_cast<std::size_t>(kind)); }

std::optional<RegionKind> region_kind_named(std::string_view name) {
  for (std::size_t i = 0; i < kKindNames.size(); ++i) {
    if (kKindNames.at(i) == name) return static_cast<RegionKind>(i);
  }
  return std::nullopt;
}

std::string_view name_of(BlockState state) {
  return kStateNames.at(static_cast<std::size_t>(state));
}

}  // namespace epweave
