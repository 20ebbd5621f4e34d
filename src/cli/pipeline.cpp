#include "cli/pipeline.h"

#include <algorithm>
#include <array>

#include "cli/file_pass.h"
#include "contract/codes.h"
#include "rewrite/source_format.h"
#include "syntax/encoding.h"
#include "syntax/source_error.h"
#include "text/word_search.h"

namespace epweave {
namespace {

const Code& code_for(SourceError::Kind kind) {
  switch (kind) {
    case SourceError::Kind::kIndentation:
      return codes::kIndentation;
    case SourceError::Kind::kConflict:
      return codes::kConflictMarker;
    case SourceError::Kind::kEncoding:
      return codes::kEncoding;
    case SourceError::Kind::kTruncated:
      return codes::kTruncated;
    case SourceError::Kind::kLimit:
      return codes::kLimit;
    case SourceError::Kind::kSyntax:
      break;
  }
  return codes::kSyntax;
}

bool passes_prefilter(std::string_view source, const RuleSet& rules, Direction direction) {
  static const std::array<std::string, 2> generated{std::string(format::kVersionAttribute),
                                                    std::string(format::kMarkerStart)};
  std::string narrow;
  if (has_wide_encoding(source)) {  // So that a model saved as UTF-16 is reported, not passed over.
    narrow = source;
    std::erase(narrow, '\0');
    source = narrow;
  }
  return (direction == Direction::kRewrite && rules.may_match(source)) ||
         contains_any_word(source, generated);
}

SourceOutcome run_pass(std::string_view source, const RuleSet& rules,
                       const PipelineOptions& options, Direction direction,
                       const Requests& requests) {
  const bool asked_for = std::ranges::any_of(requests, [&](const auto& request) {
    const std::string_view name = request.first;
    return options.records != nullptr ||
           source.find(name.substr(name.rfind('.') + 1)) != std::string_view::npos;
  });
  if (!asked_for && !passes_prefilter(source, rules, direction)) return {};
  try {
    return FilePass(source, rules, options, direction, requests).run();
  } catch (const SourceError& error) {
    const Location location = LineTable(source.substr(0, error.offset())).locate(error.offset());
    SourceOutcome outcome;
    outcome.findings.push_back(
        {Severity::kError, code_for(error.kind()), location, {}, error.what()});
    return outcome;
  }
}

}  // namespace

Pipeline::Pipeline(const std::vector<RuleFile>& rules) : rules_(std::make_shared<RuleSet>(rules)) {}

SourceOutcome Pipeline::rewrite(std::string_view source, const PipelineOptions& options,
                                std::string_view path,
                                std::span<const Declaration> declarations) const {
  const Requests requests =
      requests_for({path, declarations, options.records.get(), options.plan.get()});
  if (options.records != nullptr && requests.empty()) return {};
  return run_pass(source, *rules_, options, Direction::kRewrite, requests);
}

SourceOutcome Pipeline::revert(std::string_view source, const PipelineOptions& options) const {
  return run_pass(source, *rules_, options, Direction::kRevert, {});
}

}  // namespace epweave
