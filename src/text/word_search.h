#pragma once

#include <span>
#include <string>
#include <string_view>

namespace epweave {

// Whether any of the words occurs in the text, ignoring ASCII case. Every byte of every file passes
// through here, so it compares sixteen places at once; RE2's automaton is several times slower.
bool contains_any_word(std::string_view text, std::span<const std::string> words);

}  // namespace epweave
