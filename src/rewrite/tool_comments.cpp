#include "rewrite/tool_comments.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <optional>

#include "syntax/encoding.h"
#include "syntax/normal_form.h"
#include "text/align.h"
#include "text/lines.h"
#include "text/strings.h"

namespace epweave {
namespace {

// Any encoding but UTF-8 costs a call of Python.
std::string encoding_for(std::string_view text, const SourceIndex& file) {
  const bool is_ascii = std::ranges::all_of(text, [](unsigned char byte) { return byte < 0x80; });
  return is_ascii ? "utf-8" : declared_encoding(file.source());
}

constexpr std::string_view kTypeIgnore = "#type:ignore";
constexpr auto kToolWords = std::to_array<std::string_view>(
    {kTypeIgnore, "#noqa",         "#pragma:",    "#pragmano", "#pyright:", "#pylint:",
     "#mypy:",    "#ty:",          "#pyrefly:",   "#pyre-",    "#pytype:",  "#ruff:",
     "#flake8:",  "#fmt:",         "#yapf:",      "#isort:",   "#nosec",    "#nosemgrep",
     "#nosonar",  "#noinspection", "#codespell:", "#cspell:"});

// Empty if the piece speaks to no tool.
std::string_view tool_of(std::string_view piece) {
  std::string normal = normal_comment(piece);
  std::ranges::transform(normal, normal.begin(), to_lower);
  const auto* found = std::ranges::find_if(
      kToolWords, [&](std::string_view word) { return normal.starts_with(word); });
  return found == kToolWords.end() ? std::string_view() : *found;
}

std::string_view trimmed_right(std::string_view text) {
  return text.substr(0, text.find_last_not_of(" \t") + 1);
}

struct Piece {
  std::string_view text;
  bool for_tool = false;
};

std::vector<Piece> pieces_of(std::string_view comment) {
  std::vector<Piece> pieces;
  for (bool for_tool = false; !comment.empty();) {
    const std::string_view text = comment.substr(0, comment.find('#', 1));
    for_tool = for_tool || !tool_of(text).empty();
    pieces.push_back({trimmed_right(text), for_tool});
    comment.remove_prefix(text.size());
  }
  return pieces;
}

bool take(Pieces& pieces, std::string_view piece) {
  const auto found = std::ranges::equal_range(pieces, normal_comment(piece));
  if (!found.empty()) pieces.erase(found.begin());
  return !found.empty();
}

// mypy reads `type: ignore` only at the start of a comment, and each tool reads only its first.
void join_comment(std::string& comment, std::string_view piece) {
  const std::string_view tool = tool_of(piece);
  std::vector<std::string_view> parts;
  for (const Piece& old : pieces_of(comment)) {
    const bool replaced = tool.empty() ? normal_comment(old.text) == normal_comment(piece)
                                       : tool_of(old.text) == tool;
    if (!replaced) parts.push_back(old.text);
  }
  parts.insert(tool == kTypeIgnore ? parts.begin() : parts.end(), piece);
  comment = join(parts, "  ");
}

// Statements are compared by their words, which formatters leave alone.
std::vector<std::string> words_of(const SourceIndex& index, std::span<const LogicalLine> lines) {
  std::vector<std::string> keys;
  for (const LogicalLine& line : lines) {
    std::ranges::copy_if(line.code.of(index.masked()), std::back_inserter(keys.emplace_back()),
                         [](char byte) { return byte != '_' && is_word_byte(byte); });
  }
  return keys;
}

// For each old statement, the new one that it is or was edited into.
std::vector<std::optional<std::size_t>> successors(const std::vector<std::string>& old,
                                                   const std::vector<std::string>& now) {
  const std::vector<std::string_view> before(old.begin(), old.end());
  const std::vector<std::string_view> after(now.begin(), now.end());
  const auto likeness = [](std::string_view left, std::string_view right) {
    return (std::ranges::mismatch(left, right).in1 - left.begin()) +
           (std::mismatch(left.rbegin(), left.rend(), right.rbegin(), right.rend()).first -
            left.rbegin());
  };
  std::vector<std::optional<std::size_t>> found;
  std::size_t next = 0;
  for (const auto& [gone, added] : differences(before, after)) {
    while (found.size() < gone.begin) found.emplace_back(next++);
    for (std::size_t i = gone.begin; i < gone.end; ++i) {
      std::optional<std::size_t>& best = found.emplace_back();
      if (gone.size() == added.size()) {
        best = added.begin + (i - gone.begin);
        continue;
      }
      // A statement that is less than half like any new one is gone, and so is its comment.
      for (auto most = std::ssize(before[i]) / 2;
           const auto& item : std::span(after).subspan(added.begin, added.size())) {
        if (likeness(before[i], item) <= most) continue;
        most = likeness(before[i], item);
        best = &item - after.data();
      }
    }
    next = added.end;
  }
  while (found.size() < before.size()) found.emplace_back(next++);
  return found;
}

std::size_t rows_before(std::string_view source, const LogicalLine& line, std::size_t offset) {
  std::size_t row = 0;
  for (std::size_t at = line.whole.begin; line_end(source, at) < offset; at = next_line(source, at))
    ++row;
  return row;
}

}  // namespace

Pieces merged(const Pieces& left, const Pieces& right) {
  Pieces result;
  std::ranges::merge(left, right, std::back_inserter(result));
  return result;
}

Pieces shared(const Pieces& left, const Pieces& right) { return except(left, except(left, right)); }

Pieces except(const Pieces& all, const Pieces& dropped) {
  Pieces result;
  std::ranges::set_difference(all, dropped, std::back_inserter(result));
  return result;
}

Comments comments_of(const SourceIndex& index, Span span, Span skipped) {
  Comments comments;
  for (const Span comment : index.comments_in(span)) {
    if (comment == skipped) continue;
    for (const Piece& piece : pieces_of(comment.of(index.source()))) {
      (piece.for_tool ? comments.for_tools : comments.plain).push_back(normal_comment(piece.text));
    }
  }
  std::ranges::sort(comments.plain);
  std::ranges::sort(comments.for_tools);
  return comments;
}

std::string without_comments(const SourceIndex& index, Span span) {
  std::string text;
  for (const Span comment : index.comments_in(span)) {
    text += Span{span.begin, comment.begin}.of(index.source());
    span.begin = comment.end;
  }
  return text += span.of(index.source());
}

Pieces without_own_pragmas(Pieces pieces) {
  using namespace pragmas;
  take(pieces, kNoCover);
  for (const std::string_view own :
       {kNewAttribute, kOtherType, kUnknownBoundary, kReturnsAny, kScriptedReturnsAny}) {
    std::erase(pieces, normal_comment(own));
  }
  return pieces;
}

Draft::Draft(const SourceIndex& file, std::string_view text)
    : indented_(text.starts_with(' ') || text.starts_with('\t')),
      prelude_(concat("# coding: ", encoding_for(text, file), indented_ ? "\nif 1:\n" : "\n")),
      source_(concat(prelude_, text)),
      index_(source_) {}

std::span<const LogicalLine> Draft::lines() const {
  return std::span(index_.lines()).subspan(indented_ ? 1 : 0);
}

// The end of that row of the statement, or of the first one after it that can hold a comment.
std::size_t Draft::place_in(const LogicalLine& line, std::size_t row) const {
  for (std::size_t at = line.whole.begin;; at = next_line(source_, at)) {
    const std::size_t end = line_end(source_, at);
    if (end >= line.code.end) return end;
    if (row > 0) {
      --row;
    } else if (!index_.inside_string(end) && end > at && source_[end - 1] != '\\') {
      return end;
    }
  }
}

std::string& Draft::comment_at(std::size_t end_of_line) {
  const auto present = index_.comments_in({line_begin(source_, end_of_line), end_of_line});
  return trailing_.try_emplace(end_of_line, present.empty() ? "" : present.back().of(source_))
      .first->second;
}

void Draft::add(const LogicalLine& line, std::string_view comment) {
  std::string& present = comment_at(place_in(line, 0));
  if (present.empty()) present = comment;
}

void Draft::inherit(const SourceIndex& old, const std::vector<Span>& regions, Pieces generated) {
  const std::string_view source = old.source();
  std::vector<LogicalLine> old_lines;
  for (const Span region : regions) {
    for (std::size_t i = old.line_at(region.begin); i <= old.line_at(region.end - 1); ++i) {
      if (region.contains(old.lines()[i].code)) old_lines.push_back(old.lines()[i]);
    }
  }
  const auto successor = successors(words_of(old, old_lines), words_of(index_, lines()));

  struct Heir {
    std::string_view piece;
    const LogicalLine* line;         // Null if its statement is gone.
    std::optional<std::size_t> row;  // None for a line of its own, above the statement.
  };
  std::vector<Heir> heirs;
  for (const Span region : regions) {
    for (const Span comment : old.comments_in(region)) {
      const auto owner = std::ranges::upper_bound(
          old_lines, comment.begin, {}, [](const LogicalLine& line) { return line.whole.end; });
      if (owner == old_lines.end()) continue;
      Heir heir{};
      Pieces present;
      if (const auto number = successor[owner - old_lines.begin()]) {
        heir.line = &lines()[*number];
        const std::size_t above = *number == 0 ? prelude_.size() : lines()[*number - 1].whole.end;
        present = comments_of(index_, {above, heir.line->whole.end}).for_tools;
      }
      if (heir.line != nullptr && owner->whole.contains(comment) &&
          !trimmed_right(Span{line_begin(source, comment.begin), comment.begin}.of(source))
               .empty()) {
        // Rows correspond only if the statement is wrapped as it was.
        const bool alike = rows_before(source_, *heir.line, heir.line->code.end) ==
                           rows_before(source, *owner, owner->code.end);
        heir.row = alike ? rows_before(source, *owner, comment.begin) : 0;
      }
      for (const Piece& piece : pieces_of(comment.of(source))) {
        if (!piece.for_tool) continue;
        heir.piece = piece.text;
        if (take(present, piece.text)) {
          take(generated, piece.text);
        } else {
          heirs.push_back(heir);
        }
      }
    }
  }
  for (const auto& [piece, line, row] : heirs) {
    if (take(generated, piece) || line == nullptr) continue;
    if (row) {
      join_comment(comment_at(place_in(*line, *row)), piece);
    } else {
      own_lines_.push_back(
          {{line->whole.begin, line->whole.begin},
           concat(index_.indent_of(*line), piece, newline_near(source_, line->code.end))});
    }
  }
}

std::string Draft::text() const {
  std::vector<Edit> edits = own_lines_;
  for (const auto& [end, comment] : trailing_) {
    const auto present = index_.comments_in({line_begin(source_, end), end});
    edits.push_back(present.empty() ? Edit{{end, end}, "  " + comment}
                                    : Edit{present.back(), comment});
  }
  return apply_edits(source_, std::move(edits)).substr(prelude_.size());
}

}  // namespace epweave
