#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace epweave {

// Whether the two differ by at most one keystroke, case and separators aside.
bool is_slip_for(std::string_view word, std::string_view meant);

// What to say after rejecting `word`: "did you mean `x`?" if a choice is close, else the choices.
std::string suggestion(std::string_view word, const std::vector<std::string>& choices);

}  // namespace epweave
