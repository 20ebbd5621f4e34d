#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "syntax/source_index.h"
#include "text/edit.h"

// Comments that speak to linters, type checkers and coverage. In generated code they are the
// user's to add and remove.
namespace epweave {

// Sorted, cut at each `#` and in normal form, since formatters move, join and respace comments.
using Pieces = std::vector<std::string>;

Pieces merged(const Pieces& left, const Pieces& right);
Pieces shared(const Pieces& left, const Pieces& right);
Pieces except(const Pieces& all, const Pieces& dropped);

struct Comments {
  Pieces plain;
  Pieces for_tools;  // From a tool's word to the end of its line, which may give a reason.
};

Comments comments_of(const SourceIndex& index, Span span, Span skipped = {});
std::string without_comments(const SourceIndex& index, Span span);

// What epweave itself writes. `unused-ignore` is there because mypy's settings are not known.
namespace pragmas {
inline constexpr std::string_view kNoCover = "# pragma: no cover";
inline constexpr std::string_view kNewAttribute = "# type: ignore[attr-defined, unused-ignore]";
inline constexpr std::string_view kOtherType = "# type: ignore[assignment, unused-ignore]";
inline constexpr std::string_view kNewMethod =
    "# type: ignore[assignment, attr-defined, unused-ignore]";
inline constexpr std::string_view kUnknownBoundary =
    "# type: ignore[attr-defined, operator, union-attr, unused-ignore]";
// In a method, TorchScript takes "# type:" with several codes for a signature, and raises. It
// passes over two spaces, but black removes one, so a file that is scripted gets the second form.
inline constexpr std::string_view kReturnsAny = "#  type: ignore[no-any-return, unused-ignore]";
inline constexpr std::string_view kScriptedReturnsAny = "# type: ignore[no-any-return]";
}  // namespace pragmas

Pieces without_own_pragmas(Pieces pieces);

// Whole statements that were generated for a file, to which comments can be added.
class Draft {
 public:
  // Throws SourceError.
  Draft(const SourceIndex& file, std::string_view text);
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;

  [[nodiscard]] const SourceIndex& index() const { return index_; }
  [[nodiscard]] std::span<const LogicalLine> lines() const;

  // Unless the line has a comment: mypy wants `type: ignore` first, and TorchScript last.
  void add(const LogicalLine& line, std::string_view comment);
  // Takes over the tools' comments in `regions` of `old`, which this draft replaces, other than
  // those that were `generated` there. Each goes with its statement, or with what that became.
  void inherit(const SourceIndex& old, const std::vector<Span>& regions, Pieces generated);

  [[nodiscard]] std::string text() const;

 private:
  [[nodiscard]] std::size_t place_in(const LogicalLine& line, std::size_t row) const;
  std::string& comment_at(std::size_t end_of_line);

  bool indented_;
  std::string prelude_;
  std::string source_;
  SourceIndex index_;
  std::map<std::size_t, std::string> trailing_;  // By the end of the line.
  std::vector<Edit> own_lines_;
};

}  // namespace epweave
