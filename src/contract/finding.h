#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "text/lines.h"

namespace epweave {

// One kind of trouble. Ids are stable, and docs/codes.md lists them all.
struct Code {
  std::string_view id;
  std::string_view title;
  std::string_view remedy;

  bool operator==(const Code& other) const { return id == other.id; }
};

enum class Severity : std::uint8_t { kWarning, kError };

std::string_view name_of(Severity severity);

struct Finding {
  Severity severity = Severity::kError;
  Code code;
  Location location;
  std::string class_name;  // Empty when the finding is not about one class.
  std::string cause;       // May quote source, so it is not always valid UTF-8.
};

// Trouble with a file as a whole is shown at its start, where every tool can point.
Location shown_location(Location location);
// The class, if there is one, and the cause.
std::string message_of(const Finding& finding);

}  // namespace epweave
