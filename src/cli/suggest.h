#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace epweave {

// What to say after rejecting `word`: "did you mean `x`?" if a choice is close, else the choices.
std::string suggestion(std::string_view word, const std::vector<std::string>& choices);

}  // namespace epweave
