#pragma once

#include <optional>
#include <string_view>

#include "engine/rewriter.h"

namespace epweave {

// For a source with git's conflict markers; nothing for any other. If its two sides differ only in
// generated code, `transform` generates that again. If not, the first conflict in the user's own
// code is an error.
std::optional<SourceOutcome> transform_conflicted(std::string_view source,
                                                  const Transform& transform);

}  // namespace epweave
