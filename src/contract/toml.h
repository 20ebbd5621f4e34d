#pragma once

// toml++ asserts on some mistakes in a file, such as `[#`, just before it would report them.
#define TOML_ASSERT(condition) static_assert(true)
#include <toml++/toml.h>

#include <string_view>

#include "contract/finding.h"

namespace epweave {

// Throws a located Error with `code`, for a mistake or for a file past the limits.
toml::table parse_toml(std::string_view text, const Code& code);

}  // namespace epweave
