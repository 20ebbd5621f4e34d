#include "contract/finding.h"

#include <algorithm>

#include "text/strings.h"

namespace epweave {

std::string_view name_of(Severity severity) {
  return severity == Severity::kError ? "error" : "warning";
}

Location shown_location(Location location) {
  return {.line = std::max<std::size_t>(location.line, 1),
          .column = std::max<std::size_t>(location.column, 1)};
}

std::string message_of(const Finding& finding) {
  return concat(finding.class_name, finding.class_name.empty() ? "" : ": ", finding.cause);
}

}  // namespace epweave
