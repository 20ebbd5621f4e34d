// For any bytes: no crash, no failed self-check, a second run changes nothing, and revert is exact.

#include <cstdint>
#include <cstdlib>

#include "contract/error.h"
#include "engine/rewriter.h"
#include "syntax/lexer.h"

namespace {

void require(bool holds) {
  if (!holds) std::abort();
}

bool has_code(const epweave::SourceOutcome& outcome, const epweave::Code& code) {
  for (const epweave::Finding& finding : outcome.findings) {
    if (finding.code.id == code.id) return true;
  }
  return false;
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const epweave::Rewriter rewriter;
  const std::string_view source(reinterpret_cast<const char*>(data), size);
  try {
    require(epweave::lex(source).masked.size() == size);
  } catch (const epweave::SourceError& error) {
    require(error.offset() <= size);
  }

  static_cast<void>(rewriter.revert(source, {.force = true}));
  const epweave::SourceOutcome first = rewriter.rewrite(source, {});
  const bool was_plain = source.find("_ep_") == std::string_view::npos &&
                         source.find("epweave") == std::string_view::npos;
  if (!was_plain) return 0;
  require(!has_code(first, epweave::codes::kSelfCheck));
  require(rewriter.rewrite(source, {.preview = true}).edits.size() == first.edits.size());
  if (first.edits.empty()) return 0;

  const epweave::SourceOutcome second = rewriter.rewrite(first.text, {});
  require(second.edits.empty() && second.findings.size() == first.findings.size());
  require(rewriter.revert(first.text, {}).text == source);
  return 0;
}
