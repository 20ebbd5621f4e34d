#include "contract/boundary.h"

#include <fnmatch.h>

#include <algorithm>

#include "text/strings.h"

namespace epweave {

bool Declaration::picks(std::string_view module, std::string_view its_class) const {
  if (pattern.empty()) return its_class == class_name || its_class.ends_with('.' + class_name);
  return fnmatch(pattern.c_str(), std::string(module).c_str(), FNM_NOESCAPE) == 0;
}

std::string Declaration::label() const {
  return pattern.empty() ? concat("class = \"", class_name, '"')
                         : concat("match = \"", pattern, '"');
}

bool is_dotted_name(std::string_view text) {
  return concat('.', text, '.').find("..") == std::string::npos &&
         std::ranges::all_of(text, [](char byte) { return byte == '.' || is_word_byte(byte); });
}

bool is_compute_fn(std::string_view text) {
  const std::size_t colon = text.find(':');
  return colon != std::string_view::npos && is_dotted_name(text.substr(0, colon)) &&
         is_dotted_name(text.substr(colon + 1));
}

}  // namespace epweave
