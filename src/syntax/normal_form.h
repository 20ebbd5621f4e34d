#pragma once

#include <string>

#include "syntax/source_index.h"

namespace epweave {

// A spelling of the node that formatters do not change: it ignores layout, redundant parentheses,
// trailing commas, quote style, the splitting of strings and the case of numbers. Fingerprints of
// it are stored in users' files, so its output must never change within a format version.
std::string normal_form(const SourceIndex& index, const Node& node);

std::string normal_type_parameters(const SourceIndex& index, const Node& function);

// Likewise for a comment, from one `#` to the next.
std::string normal_comment(std::string_view piece);

}  // namespace epweave
