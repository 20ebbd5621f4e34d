// For any bytes: no failed self-check, a second run changes nothing, and revert is exact.

#include <algorithm>

#include "contract/error.h"
#include "engine/notebook.h"
#include "engine/rewriter.h"
#include "syntax/lexer.h"
#include "target.h"

namespace epweave::fuzz {
namespace {

const Rewriter& rewriter() {
  static const Rewriter built;
  return built;
}

SourceOutcome rewrite(std::string_view source) { return rewriter().rewrite(source, {}); }
SourceOutcome revert(std::string_view source) { return rewriter().revert(source, {}); }

bool is_plain(std::string_view source) {
  return source.find("_ep_") == std::string_view::npos &&
         source.find("epweave") == std::string_view::npos &&
         source.find("<<<<<<<") == std::string_view::npos;
}

const Target kRewrite("rewrite", [](std::string_view source) {
  try {
    require(lex(source).masked.size() == source.size());
  } catch (const SourceError& error) {
    require(error.offset() <= source.size());
  }
  static_cast<void>(rewriter().revert(source, {.force = true}));
  const SourceOutcome first = rewrite(source);
  if (!is_plain(source)) return;
  require(std::ranges::count(first.findings, codes::kSelfCheck, &Finding::code) == 0);
  require(rewriter().rewrite(source, {.preview = true}).edits.size() == first.edits.size());
  if (first.edits.empty()) return;

  const SourceOutcome second = rewrite(first.text);
  require(second.edits.empty() && second.findings.size() == first.findings.size());
  require(revert(first.text).text == source);
});

const Target kNotebook("notebook", [](std::string_view notebook) {
  const SourceOutcome first = transform_notebook(notebook, rewrite);
  if (first.edits.empty() || !is_plain(notebook)) return;
  require(transform_notebook(first.text, rewrite).edits.empty());
  require(transform_notebook(first.text, revert).text == notebook);
});

}  // namespace
}  // namespace epweave::fuzz
