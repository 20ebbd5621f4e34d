#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "contract/finding.h"

namespace epweave {

// Valid UTF-8 on one line that cannot steer a terminal: anything else is spelled as \xNN.
std::string printable(std::string_view text);
// For the start of a line, where "::" would be a command to GitHub Actions.
std::string printable_first(std::string_view text);

// A printable piece of the line that a finding points at.
struct Excerpt {
  std::string line;       // Empty when there is nothing to show.
  std::size_t caret = 0;  // In characters.
};

// `findings` must be sorted by location.
std::vector<Excerpt> excerpts_for(std::string_view text, const std::vector<Finding>& findings);

}  // namespace epweave
