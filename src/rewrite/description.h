#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "contract/block.h"

// The assignments by which rewritten source describes itself to the runtime, and to the next run.
namespace epweave {

// `prefix` goes before each name: empty in a class, "function." after a function.
std::vector<std::string> description_lines(const BlockContract& block, std::string_view prefix);

// What stood in such assignments, as far as it can be read. Formatting does not matter.
StandingFacts read_description(std::string_view regions_table, std::string_view declared_table);

// Whether two spellings of such assignments differ only as formatters make them differ.
bool same_description(std::string_view left, std::string_view right);

}  // namespace epweave
