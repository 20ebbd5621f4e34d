#include "engine/signatures.h"

#include <algorithm>

#include "rewrite/fingerprint.h"
#include "rewrite/split.h"

namespace epweave {
namespace {

std::vector<Edit> carrying_edits(const SourceIndex& index) {
  std::vector<Edit> edits;
  for (const Definition& wrapper : index.definitions()) {
    const auto marker = find_marker(index, wrapper);
    if (!marker) continue;
    const auto original = std::ranges::find_if(index.definitions(), [&](const Definition& other) {
      return other.parent == wrapper.parent && other.name == marker->original && !other.is_class;
    });
    if (original == index.definitions().end()) continue;
    carry_head(index, {&index.function_info(wrapper), &index.function_info(*original), marker},
               edits);
  }
  return sorted_edits(std::move(edits));
}

}  // namespace

std::optional<SourceOutcome> transform_with_signatures_carried(std::string_view source,
                                                               const Transform& transform) {
  const std::vector<Edit> carried = carrying_edits(SourceIndex(source));
  if (carried.empty()) return std::nullopt;
  const std::string text = apply_edits(source, carried);
  SourceOutcome outcome = transform(text);

  // A place within a carried part is taken to be its start.
  const auto in_source = [&](std::size_t offset) {
    for (const Edit& edit : carried) {
      if (offset <= edit.span.begin) break;
      if (offset < edit.span.begin + edit.text.size()) return edit.span.begin;
      offset = offset - edit.text.size() + edit.span.size();
    }
    return offset;
  };
  std::vector<std::size_t> starts;
  for (std::size_t at = 0; at < text.size(); at = next_line(text, at)) starts.push_back(at);
  LineTable lines(source);
  outcome.relocate([&](Location at) {
    if (at.line == 0 || at.line > starts.size()) return at;
    return Location{lines.locate(in_source(starts[at.line - 1])).line, at.column};
  });
  if (outcome.edits.empty()) return outcome;

  for (Edit& edit : outcome.edits) {
    edit.span = {in_source(edit.span.begin), in_source(edit.span.end)};
  }
  outcome.edits.insert(outcome.edits.end(), carried.begin(), carried.end());
  outcome.edits = sorted_edits(std::move(outcome.edits));
  if (apply_edits(source, outcome.edits) != outcome.text) return std::nullopt;
  return outcome;
}

}  // namespace epweave
