#include "cli/output/message.h"

#include "cli/build/excerpt.h"
#include "cli/io/console.h"
#include "text/strings.h"

namespace epweave {

void print_message(const std::string& path, const Finding& finding) {
  const Console console(stderr);
  const Location at = shown_location(finding.location);
  const std::string place =
      path.empty() ? "epweave:" : concat(printable_first(path), ':', at.line, ':', at.column, ':');
  const Tint tint = finding.severity == Severity::kError ? Tint::kRed : Tint::kYellow;
  console.write(
      concat(console.tinted(Tint::kBold, place), ' ',
             console.tinted(tint, concat(name_of(finding.severity), ' ', finding.code.id)), ": ",
             printable(message_of(finding)), "\n  ", console.tinted(Tint::kCyan, "help:"), ' ',
             finding.code.remedy, '\n'));
}

}  // namespace epweave
