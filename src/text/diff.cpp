#include "text/diff.h"

#include <algorithm>
#include <span>

#include "text/align.h"
#include "text/strings.h"

namespace epweave {
namespace {

// A patch's lines end at LF alone, unlike Python's. Each line here includes its end.
using PatchLines = std::span<const std::string_view>;

constexpr std::size_t kContextLines = 3;

std::vector<std::string_view> split_patch_lines(std::string_view text) {
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    lines.push_back(text.substr(0, std::min(text.find('\n'), text.size() - 1) + 1));
    text.remove_prefix(lines.back().size());
  }
  return lines;
}

// The text without the lines that lie too far past `offset` to be in a patch.
std::string_view through_context(std::string_view text, std::size_t offset) {
  for (std::size_t line = 0; line <= kContextLines; ++line) {
    offset = text.find('\n', offset);
    if (offset++ == std::string_view::npos) return text;
  }
  return text.substr(0, offset);
}

// The old lines [begin, end) become `added`.
struct LineChange {
  std::size_t begin = 0;
  std::size_t end = 0;
  std::vector<std::string> added;
};

// A refreshed wrapper is one large edit that keeps most lines. The patch shows only what differs.
void add_changes(std::vector<LineChange>& changes, std::size_t first, PatchLines before,
                 PatchLines after) {
  for (const Difference& difference : differences(before, after)) {
    const std::size_t begin = first + difference.before.begin;
    if (changes.empty() || changes.back().end != begin) changes.push_back({begin, begin, {}});
    changes.back().end += difference.before.size();
    const PatchLines added = after.subspan(difference.after.begin, difference.after.size());
    changes.back().added.insert(changes.back().added.end(), added.begin(), added.end());
  }
}

std::vector<LineChange> line_changes(std::string_view source, PatchLines lines,
                                     const std::vector<Edit>& edits) {
  std::vector<LineChange> changes;
  std::size_t line = 0;    // The first line that no earlier edit touched,
  std::size_t offset = 0;  // and where it starts.
  for (auto edit = edits.begin(); edit != edits.end();) {
    while (line + 1 < lines.size() && offset + lines[line].size() <= edit->span.begin) {
      offset += lines[line++].size();
    }
    const std::size_t first = line;
    std::size_t copied = offset;
    std::string text;
    do {
      text += source.substr(copied, edit->span.begin - copied);
      text += edit->text;
      copied = edit->span.end;
      // Taking the line after the edit too keeps the new text whole if a line end was removed.
      while (line < lines.size() && offset <= copied) offset += lines[line++].size();
      ++edit;
    } while (edit != edits.end() && (edit->span.begin < offset || line == lines.size()));
    text += source.substr(copied, offset - copied);
    add_changes(changes, first, lines.subspan(first, line - first), split_patch_lines(text));
  }
  return changes;
}

// Spelled as git does: C quoting where needed, and a tab to end a name that holds a space.
std::string patch_file_name(std::string_view side, std::string_view path) {
  std::string escaped;
  for (const char byte : path) {
    const auto value = static_cast<unsigned char>(byte);
    if (value < 0x20 || value == 0x7F) {
      escaped += concat('\\', value / 64, value / 8 % 8, value % 8);
    } else {
      if (byte == '"' || byte == '\\') escaped += '\\';
      escaped += byte;
    }
  }
  if (escaped != path || path.ends_with(' ')) return concat('"', side, escaped, '"');
  return concat(side, path, path.find(' ') == std::string_view::npos ? "" : "\t");
}

std::string hunk_range(std::size_t begin, std::size_t count) {
  return count == 1 ? concat(begin + 1) : concat(count == 0 ? begin : begin + 1, ',', count);
}

void append_patch_line(std::string& patch, char mark, std::string_view line) {
  patch += mark;
  patch += line;
  if (!line.ends_with('\n')) patch += "\n\\ No newline at end of file\n";
}

}  // namespace

std::string unified_diff(std::string_view path, std::string_view source,
                         const std::vector<Edit>& edits) {
  if (edits.empty()) return {};
  source = through_context(source, edits.back().span.end);
  const std::vector<std::string_view> lines = split_patch_lines(source);
  const std::vector<LineChange> changes = line_changes(source, lines, edits);
  if (changes.empty()) return {};

  // No `diff --git` line: with one, git would take the path from the repository's root.
  std::string patch =
      concat("--- ", patch_file_name("a/", path), "\n+++ ", patch_file_name("b/", path), '\n');
  std::size_t removed = 0;
  std::size_t added = 0;
  for (auto change = changes.begin(); change != changes.end();) {
    const std::size_t old_begin = change->begin - std::min(change->begin, kContextLines);
    const std::size_t new_begin = old_begin + added - removed;
    std::size_t line = old_begin;
    std::string body;
    do {
      while (line < change->begin) append_patch_line(body, ' ', lines[line++]);
      while (line < change->end) append_patch_line(body, '-', lines[line++]);
      for (const std::string& text : change->added) append_patch_line(body, '+', text);
      removed += change->end - change->begin;
      added += change->added.size();
      ++change;
    } while (change != changes.end() && change->begin - line <= 2 * kContextLines);
    const std::size_t old_end = std::min(line + kContextLines, lines.size());
    while (line < old_end) append_patch_line(body, ' ', lines[line++]);
    patch += concat("@@ -", hunk_range(old_begin, old_end - old_begin), " +",
                    hunk_range(new_begin, old_end + added - removed - new_begin), " @@\n", body);
  }
  return patch;
}

}  // namespace epweave
