#include "engine/conflicts.h"

#include <algorithm>

#include "contract/error.h"
#include "rewrite/file_editor.h"
#include "rewrite/fingerprint.h"
#include "text/strings.h"

namespace epweave {
namespace {

constexpr std::size_t kShortestMarker = 7;
constexpr std::size_t kMostConflictsTried = 32;  // Each try parses the file's blocks.

// Whole lines.
struct Conflict {
  Span whole;
  Span ours;
  Span theirs;
};

char marker_at(std::string_view source, std::size_t at) {
  const std::string_view line = Span{at, line_end(source, at)}.of(source);
  if (line.size() < kShortestMarker) return '\0';
  const std::size_t length = std::min(line.find_first_not_of(line.front()), line.size());
  return length >= kShortestMarker && (length == line.size() || line[length] == ' ') ? line.front()
                                                                                     : '\0';
}

std::vector<Conflict> find_conflicts(std::string_view source) {
  std::vector<Conflict> conflicts;
  Conflict open;
  char last = '>';
  for (std::size_t at = line_begin(source, 0); at < source.size(); at = next_line(source, at)) {
    const char marker = marker_at(source, at);
    const std::size_t next = next_line(source, at);
    if (marker == '<') {
      open = {{at, at}, {next, next}, {}};
    } else if ((marker == '|' || marker == '=') && last == '<') {
      open.ours.end = at;
      open.theirs.begin = next;
    } else if (marker == '=' && last == '|') {
      open.theirs.begin = next;
    } else if (marker == '>' && last == '=') {
      open.theirs.end = at;
      open.whole.end = next;
      conflicts.push_back(open);
    } else {
      continue;
    }
    last = marker;
  }
  return conflicts;
}

// With their side of the first `count` conflicts, and ours of the rest.
std::string side_of(std::string_view source, const std::vector<Conflict>& conflicts,
                    std::size_t count) {
  std::vector<Edit> edits;
  edits.reserve(conflicts.size());
  for (const Conflict& conflict : conflicts) {
    const Span side = edits.size() < count ? conflict.theirs : conflict.ours;
    edits.push_back({conflict.whole, std::string(side.of(source))});
  }
  return apply_edits(source, std::move(edits));
}

std::optional<std::string> users_code(const std::string& text) {
  try {
    return original_text_of(text);
  } catch (const OffsetError&) {
    return std::nullopt;
  }
}

// A wrapper that git merged has two parents and matches neither's fingerprints, so it is given its
// own. Then it counts as stale, while a hand edit of any other wrapper is still noticed.
std::string with_merged_wrappers_signed(const std::string& text, const std::vector<Span>& places) {
  const SourceIndex index(text);
  std::vector<Edit> edits;
  for (const Definition& definition : index.definitions()) {
    const auto marker = find_marker(index, definition);
    const auto place = std::ranges::lower_bound(places, definition.span.begin, {}, &Span::end);
    if (!marker || place == places.end() || place->begin > definition.span.end) continue;
    const FunctionForm form = form_of(index, index.function_info(definition));
    for (const auto& [old, part] :
         {std::pair(marker->head, &form.head), {marker->body, &form.body}}) {
      if (old.empty()) continue;
      const auto at = static_cast<std::size_t>(old.data() - text.data());
      edits.push_back({{at, at + old.size()}, part->fingerprint({})});
    }
  }
  return apply_edits(text, std::move(edits));
}

SourceOutcome resolve(std::string_view source, const std::vector<Conflict>& conflicts,
                      const std::string& ours, const Transform& transform) {
  std::vector<Span> places;        // Of each conflict, in `ours`.
  std::vector<std::size_t> lines;  // The line there on which each starts.
  LineTable our_lines(ours);
  for (std::size_t removed = 0; const Conflict& conflict : conflicts) {
    const std::size_t begin = conflict.whole.begin - removed;
    places.push_back({begin, begin + conflict.ours.size()});
    lines.push_back(our_lines.locate(begin).line);
    removed += conflict.whole.size() - conflict.ours.size();
  }
  const std::string text = with_merged_wrappers_signed(ours, places);
  SourceOutcome outcome = transform(text);

  for (const std::size_t line : lines) {
    const auto after = std::ranges::upper_bound(
        outcome.blocks, line, {}, [](const BlockSummary& block) { return block.location.line; });
    if (after == outcome.blocks.begin() || std::prev(after)->state != BlockState::kCurrent)
      continue;
    std::prev(after)->state = BlockState::kStale;
  }
  LineTable source_lines(source);
  outcome.relocate([&](Location at) {
    const auto count =
        static_cast<std::size_t>(std::ranges::upper_bound(lines, at.line) - lines.begin());
    if (count == 0) return at;
    const Conflict& last = conflicts[count - 1];
    const std::size_t end = our_lines.locate(places[count - 1].end).line;
    at.line += at.line < end ? source_lines.locate(last.ours.begin).line - lines[count - 1]
                             : source_lines.locate(last.whole.end).line - end;
    return at;
  });
  if (outcome.failed()) return outcome;
  if (outcome.edits.empty()) outcome.text = text;
  outcome.edits = {{{0, source.size()}, outcome.text}};
  return outcome;
}

}  // namespace

std::optional<SourceOutcome> transform_conflicted(std::string_view source,
                                                  const Transform& transform) {
  const std::vector<Conflict> conflicts = find_conflicts(source);
  if (conflicts.empty()) return std::nullopt;
  const std::string ours = side_of(source, conflicts, 0);
  const std::optional<std::string> code = users_code(ours);
  if (code && code == users_code(side_of(source, conflicts, conflicts.size()))) {
    return resolve(source, conflicts, ours, transform);
  }
  std::size_t first = 0;
  while (code && first + 1 < std::min(conflicts.size(), kMostConflictsTried) &&
         code == users_code(side_of(source, conflicts, first + 1))) {
    ++first;
  }
  const Location location = LineTable(source).locate(conflicts[first].whole.begin);
  SourceOutcome outcome;
  outcome.findings.push_back(
      Error(codes::kConflictMarker, "the file holds a merge conflict", location).finding());
  return outcome;
}

}  // namespace epweave
