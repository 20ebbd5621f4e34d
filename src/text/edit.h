#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "text/span.h"

namespace epweave {

// Replaces `span` with `text`. An empty span inserts; empty text deletes.
struct Edit {
  Span span;
  std::string text;
};

class EditConflict : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

// Orders edits by position; insertions at one point keep their order. Throws EditConflict, naming
// both, if two overlap.
std::vector<Edit> sorted_edits(std::vector<Edit> edits);

// Applies all edits in one pass, or throws EditConflict.
std::string apply_edits(std::string_view source, std::vector<Edit> edits);

}  // namespace epweave
