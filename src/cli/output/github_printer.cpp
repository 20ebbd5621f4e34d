// GitHub Actions' workflow commands, which become annotations on a pull request.

#include <utility>

#include "cli/io/git.h"
#include "cli/io/paths.h"
#include "cli/output/printer.h"
#include "text/hash.h"
#include "text/strings.h"

namespace epweave {
namespace {

std::string escape_command_text(std::string_view text, std::string_view reserved) {
  std::string escaped;
  for (const char byte : text) {
    if (reserved.find(byte) == std::string_view::npos) {
      escaped += byte;
    } else {
      escaped += percent_escape(byte);
    }
  }
  return printable(escaped);
}

std::string escape_data(std::string_view text) { return escape_command_text(text, "%\r\n"); }
std::string escape_property(std::string_view text) { return escape_command_text(text, "%\r\n:,"); }

class GitHubPrinter final : public Printer {
 public:
  explicit GitHubPrinter(PrinterSetup setup) : setup_(std::move(setup)) {}

  void add(const FileResult& result) override {
    for (const Finding& finding : annotations_of(result, setup_.invocation)) {
      const std::string path = path_in_repository(absolute_path(result.source->path));
      const Location at = shown_location(finding.location);
      // The log shows only the message, so it repeats the place.
      const std::string message = concat(path, ':', at.line, ':', at.column, ": ", finding.code.id,
                                         ' ', message_of(finding), "\nhelp: ", finding.code.remedy);
      setup_.results.write(concat("::", name_of(finding.severity), " title=epweave ",
                                  finding.code.id, ",file=", escape_property(path), ",line=",
                                  at.line, ",col=", at.column, "::", escape_data(message), '\n'));
    }
  }

  void finish(const Summary& /*summary*/) override {}

 private:
  PrinterSetup setup_;
};

}  // namespace

std::unique_ptr<Printer> github_printer(const PrinterSetup& setup) {
  return std::make_unique<GitHubPrinter>(setup);
}

}  // namespace epweave
