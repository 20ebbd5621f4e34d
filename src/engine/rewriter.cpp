#include "engine/rewriter.h"

#include <algorithm>
#include <array>

#include "contract/error.h"
#include "engine/conflicts.h"
#include "engine/file_pass.h"
#include "engine/signatures.h"
#include "rewrite/source_format.h"
#include "syntax/encoding.h"
#include "text/word_search.h"

namespace epweave {
namespace {

bool passes_prefilter(std::string_view source, const RuleSet& rules, Direction direction) {
  static const std::array<std::string, 2> generated{std::string(format::kVersionAttribute),
                                                    std::string(format::kMarkerStart)};
  std::string narrow;
  if (has_wide_encoding(source)) {  // So that a model saved as UTF-16 is reported, not passed over.
    narrow = source;
    std::erase(narrow, '\0');
    source = narrow;
  }
  WordFinder words(source);
  return (direction == Direction::kRewrite && rules.may_match(words)) || words.finds_any(generated);
}

SourceOutcome run_checked(std::string_view source, const RuleSet& rules,
                          const RewriteOptions& options, Direction direction,
                          const Requests& requests) {
  try {
    return FilePass(source, rules, options, direction, requests).run();
  } catch (const SourceError& error) {
    const Location location = LineTable(source.substr(0, error.offset())).locate(error.offset());
    SourceOutcome outcome;
    outcome.findings.push_back({Severity::kError, error.code(), location, {}, error.what()});
    return outcome;
  }
}

SourceOutcome run_pass(std::string_view source, const RuleSet& rules, const RewriteOptions& options,
                       Direction direction, const Requests& requests) {
  const bool asked_for = std::ranges::any_of(requests, [&](const auto& request) {
    const std::string_view name = request.first;
    return options.records != nullptr ||
           source.find(name.substr(name.rfind('.') + 1)) != std::string_view::npos;
  });
  if (!asked_for && !passes_prefilter(source, rules, direction)) return {};
  const Transform as_it_is = [&](std::string_view text) {
    return run_checked(text, rules, options, direction, requests);
  };
  const Transform transform = [&](std::string_view text) {
    SourceOutcome outcome = as_it_is(text);
    if (std::ranges::count(outcome.blocks, BlockState::kEdited, &BlockSummary::state) == 0)
      return outcome;
    return transform_with_signatures_carried(text, as_it_is).value_or(std::move(outcome));
  };
  SourceOutcome outcome = transform(source);
  // A file that could be read has no conflict, whatever its strings hold.
  if (!outcome.failed() || !outcome.blocks.empty()) return outcome;
  return transform_conflicted(source, transform).value_or(std::move(outcome));
}

}  // namespace

bool SourceOutcome::failed() const {
  return std::ranges::find(findings, Severity::kError, &Finding::severity) != findings.end();
}

void SourceOutcome::relocate(const std::function<Location(Location)>& in_file) {
  for (Finding& finding : findings) finding.location = in_file(finding.location);
  for (BlockSummary& block : blocks) {
    block.location = in_file(block.location);
    for (RegionSummary& region : block.regions) region.location = in_file(region.location);
  }
}

Rewriter::Rewriter(const std::vector<RuleFile>& rules) : rules_(std::make_shared<RuleSet>(rules)) {}

SourceOutcome Rewriter::rewrite(std::string_view source, const RewriteOptions& options,
                                std::string_view path,
                                std::span<const Declaration> declarations) const {
  const Requests requests =
      requests_for({path, declarations, options.records.get(), options.plan.get()});
  if (options.records != nullptr && requests.empty()) return {};
  return run_pass(source, *rules_, options, Direction::kRewrite, requests);
}

SourceOutcome Rewriter::revert(std::string_view source, const RewriteOptions& options) const {
  return run_pass(source, *rules_, options, Direction::kRevert, {});
}

}  // namespace epweave
