#include "cli/plan_file.h"

#include "cli/console.h"
#include "cli/disk.h"
#include "cli/excerpt.h"
#include "cli/failure.h"
#include "cli/printer.h"
#include "text/strings.h"

namespace epweave {

Plan read_plan_file(const std::string& path) {
  return about_file(path, [&] { return parse_plan(read_whole_file(path)); });
}

std::string read_whole_file(const std::string& path) {
  try {
    return std::string(FileReader().read(path));
  } catch (const Failure& failure) {
    throw PlanError(failure.finding().code, failure.what(), path);
  }
}

void print_message(const std::string& path, const Finding& finding) {
  const Console console(stderr);
  const Location at = shown_location(finding.location);
  const std::string place =
      path.empty() ? "epweave:" : concat(printable(path), ':', at.line, ':', at.column, ':');
  const Tint tint = finding.severity == Severity::kError ? Tint::kRed : Tint::kYellow;
  console.write(
      concat(console.tinted(Tint::kBold, place), ' ',
             console.tinted(tint, concat(name_of(finding.severity), ' ', finding.code.id)), ": ",
             printable(message_of(finding)), "\n  ", console.tinted(Tint::kCyan, "help:"), ' ',
             finding.code.remedy, '\n'));
}

}  // namespace epweave
