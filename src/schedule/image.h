#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "schedule/config.h"

// A config as bytes. docs/internals.md gives the layout.
namespace epweave::schedule {

inline constexpr std::uint32_t kImageVersion = 1;
inline constexpr std::size_t kImageHeaderBytes = 24;

std::string encode_image(const RuntimeConfig& config);
// Fills in the header, for the body that follows it.
void seal_image(std::string& image);

// Throws Error. In the result, every number that refers to a table is within it.
RuntimeConfig decode_image(std::string_view image);

}  // namespace epweave::schedule
