#include <algorithm>
#include <utility>

#include "cli/output/printer.h"
#include "text/strings.h"

namespace epweave {
namespace {

std::string_view meaning_of(BlockState state) {
  switch (state) {
    case BlockState::kNew:
      return "`epweave rewrite` will split it";
    case BlockState::kCurrent:
      return "split, and up to date";
    case BlockState::kStale:
      return "changed since it was split; `epweave rewrite` will refresh it";
    case BlockState::kEdited:
      return "its generated code was edited by hand";
    case BlockState::kObsolete:
      return "no longer a block to split; `epweave rewrite` will restore it";
    case BlockState::kRefused:
      return "not proved safe to split";
    case BlockState::kSkipped:
      return "opted out, or not selected";
  }
  return {};
}

std::string place_in(const FileResult& result, Location location) {
  const Location shown = shown_location(location);
  return concat(printable_first(result.source->name), ':', shown.line, ':', shown.column, ':');
}

class TextPrinter final : public Printer {
 public:
  explicit TextPrinter(PrinterSetup setup) : setup_(std::move(setup)) {}

  void add(const FileResult& result) override {
    if (setup_.invocation.action == Action::kExplain) return explain(result);
    for (std::size_t i = 0; i < result.findings.size(); ++i) {
      print_finding(setup_.messages, result, i);
    }
    if (result.status == FileStatus::kChanged || result.published) announce_change(result);
  }

  void finish(const Summary& summary) override {
    if (!setup_.quiet) setup_.messages.write(summary.line(setup_.invocation) + '\n');
  }

 private:
  static std::string patch_lines(const BlockSummary& block) {
    std::string text;
    for (const Patch& patch : block.patches) {
      text += printable_first(concat("  ", patch.module, ": ", patch.class_name, ", ",
                                     name_of(patch.kind), ", as ", patch.source_form)) +
              '\n';
    }
    return text;
  }

  void announce_change(const FileResult& result) const {
    const Source& source = *result.source;
    const Invocation& invocation = setup_.invocation;
    if (setup_.quiet || invocation.diff || (invocation.writes() && source.from_standard_input))
      return;
    const bool reverts = invocation.action == Action::kRevert;
    const std::string_view verb = invocation.check ? (reverts ? "Would revert" : "Would rewrite")
                                                   : (reverts ? "Reverted" : "Rewrote");
    setup_.results.write(
        concat(verb, ' ', setup_.results.tinted(Tint::kBold, printable(source.name)),
               invocation.out.empty() ? "" : " into ", printable(invocation.out), '\n'));
    for (const BlockSummary& block : result.blocks) setup_.results.write(patch_lines(block));
  }

  // Here a warning is part of the answer, so it goes with the results, after its block.
  void explain(const FileResult& result) const {
    std::size_t next = 0;
    const auto print_findings_before = [&](std::size_t line) {
      for (; next < result.findings.size() && result.findings[next].location.line < line; ++next) {
        const bool is_error = result.findings[next].severity == Severity::kError;
        print_finding(is_error ? setup_.messages : setup_.results, result, next);
      }
    };
    for (const BlockSummary& block : result.blocks) {
      print_findings_before(block.location.line);
      print_block(result, block);
    }
    print_findings_before(std::string::npos);
  }

  void print_block(const FileResult& result, const BlockSummary& block) const {
    const Console& console = setup_.results;
    std::string text =
        concat(console.tinted(Tint::kBold, place_in(result, block.location)), ' ',
               printable(block.class_name), ": ", console.tinted(Tint::kCyan, name_of(block.state)),
               " (", meaning_of(block.state), ")\n");
    for (const RegionSummary& region : block.regions) {
      text += printable(concat("  ", region.method, ", line ", region.location.line, ": ",
                               name_of(region.kind), " region over self",
                               region.experts.empty() ? "" : ".", region.experts, ", ",
                               region.way(), ", by rule ", region.rule));
      text += '\n';
    }
    if (!block.regions.empty() && !block.regions.front().reason.empty())
      text += printable(concat("  gathered, since ", block.regions.front().reason)) + '\n';
    console.write(text + patch_lines(block));
  }

  static void print_finding(const Console& console, const FileResult& result, std::size_t index) {
    const Finding& finding = result.findings[index];
    const Excerpt& excerpt = result.excerpts[index];
    const Tint tint = finding.severity == Severity::kError ? Tint::kRed : Tint::kYellow;
    std::string text =
        concat(console.tinted(Tint::kBold, place_in(result, finding.location)), ' ',
               console.tinted(tint, concat(name_of(finding.severity), ' ', finding.code.id)), ": ",
               printable(message_of(finding)), '\n');
    if (!excerpt.line.empty()) {
      text += concat("  | ", excerpt.line, "\n  | ", std::string(excerpt.caret, ' '),
                     console.tinted(tint, "^"), '\n');
    }
    console.write(
        concat(text, "  ", console.tinted(Tint::kCyan, "help:"), ' ', finding.code.remedy, '\n'));
  }

  PrinterSetup setup_;
};

}  // namespace

std::unique_ptr<Printer> text_printer(const PrinterSetup& setup) {
  return std::make_unique<TextPrinter>(setup);
}

}  // namespace epweave
