#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace epweave {

// "Python" is the python3 that is installed beside this program, or else the one on PATH.

// What the first Python that has an answer wrote after a NUL, which sets it apart from whatever a
// start-up hook prints. The script must read all of `input` before it writes.
std::optional<std::string> ask_python(const std::vector<std::string>& arguments,
                                      std::string_view input = {});

// A Codec. Only Python's own codecs have all of its encodings, under its names, on every system.
std::string mask_with_python(std::string_view source, const std::string& encoding);

// Becomes `python -m epweave` of the package that this program was installed with. Throws
// UsageError if there is none.
[[noreturn]] void hand_over_to_python(const std::vector<std::string>& arguments);

}  // namespace epweave
