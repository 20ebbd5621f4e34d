#pragma once

#include <span>
#include <vector>

#include "syntax/source_index.h"
#include "text/edit.h"

namespace epweave {

// Further edits that cut out the classes, and the bodies of functions, which `edits` (sorted) do
// not touch. What is left still shows everything that the edits do, and is far quicker to parse.
std::vector<Edit> elide_untouched(const SourceIndex& index, std::span<const Edit> edits);

// Likewise for the bodies of wrappers, which are parsed when they are made.
std::vector<Edit> elide_branches(const SourceIndex& index);

}  // namespace epweave
