#pragma once

#include <string_view>

// The names that rewritten source shares with the runtime and with every later release.
namespace epweave::format {

// Of markers, which every format of source has alike.
inline constexpr int kVersion = 1;
// A class states the oldest format that has what its wrappers call.
inline constexpr int kNewestFormat = 3;

inline constexpr std::string_view kToggle = "ep_enable";
inline constexpr std::string_view kVersionAttribute = "_ep_format";
inline constexpr std::string_view kRegionsAttribute = "_ep_regions";
inline constexpr std::string_view kBoundariesAttribute = "_ep_declared";
inline constexpr std::string_view kBoundary = "_ep_boundary";

// A function bound to instances: `fn` keeps its text as `fn_hp_impl`, bound as `_forward_impl`.
inline constexpr std::string_view kBoundSuffix = "_hp_impl";
inline constexpr std::string_view kBoundOriginal = "_forward_impl";

// A whole marker: "# epweave: generated from _forward_impl; edit that instead. v1 0a1b2c-3d4e5f"
inline constexpr std::string_view kMarkerStart = "# epweave: generated from ";
inline constexpr std::string_view kMarkerAdvice = "; edit that instead.";

}  // namespace epweave::format
