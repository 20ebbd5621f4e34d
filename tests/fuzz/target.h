#pragma once

#include <cstdlib>
#include <string_view>

namespace epweave::fuzz {

// Registers a reader under a name. It may throw Error; anything else that it throws is a finding.
// tests/fuzz/run lists its seeds, and uses NAME.dict if there is one.
struct Target {
  Target(const char* name, void (*read)(std::string_view bytes)) noexcept;
};

inline void require(bool holds) {
  if (!holds) std::abort();
}

}  // namespace epweave::fuzz
