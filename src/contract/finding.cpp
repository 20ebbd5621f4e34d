#include "contract/finding.h"

namespace epweave {

std::string_view name_of(Severity severity) {
  return severity == Severity::kError ? "error" : "warning";
}

}  // namespace epweave
