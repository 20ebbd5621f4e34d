#pragma once

#include <optional>
#include <string_view>

#include "engine/rewriter.h"

namespace epweave {

// The wrapper has the `def` line that the method had before the rewrite, so that is where git puts
// an older branch's edit of the signature. This carries such edits to the originals, and transforms
// the result. Nothing if there are none.
std::optional<SourceOutcome> transform_with_signatures_carried(std::string_view source,
                                                               const Transform& transform);

}  // namespace epweave
