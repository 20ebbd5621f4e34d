#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "text/span.h"

namespace epweave {

struct LogicalLine {
  Span whole;  // From the start of its first physical line through its last line end.
  Span code;   // From its first token through its last.
  std::size_t depth = 0;
};

// All vectors are in source order.
struct LexedSource {
  // The source at the same offsets, with everything the grammar mishandles made plain: comments,
  // line ends inside brackets, backslashes, tabs, unpacking stars and type parameters are spaces,
  // and the literal text of strings and all non-ASCII text are underscores.
  std::string masked;
  std::vector<LogicalLine> lines;
  std::vector<Span> comments;
  std::vector<Span> multiline_strings;
  std::vector<Span> hidden_code;  // The stars and type parameters that were masked.
};

// Checks encoding, strings, brackets and indentation as CPython does. Throws SourceError.
LexedSource lex(std::string_view source);

}  // namespace epweave
