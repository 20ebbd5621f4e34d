#include "engine/notebook.h"

#include <re2/re2.h>

#include <algorithm>

#include "contract/error.h"
#include "engine/notebook_cells.h"
#include "syntax/lexer.h"
#include "text/strings.h"

namespace epweave {
namespace {

constexpr std::size_t kMostLookalikes = 100;  // Each costs a pass over the cell.

bool lexes(std::string_view text) {
  try {
    lex(text);
    return true;
  } catch (const SourceError&) {
    return false;
  }
}

// The cell as Python, at the same offsets: IPython's own lines become comments. Nothing if it is in
// another language, or if it cannot be read and defines nothing.
std::optional<std::string> python_of(std::string text) {
  static const RE2 cell_magic(R"(\A\s*%%)");
  static const RE2 python_magic(
      R"(\A\s*%%((time|timeit|capture|prun|debug|python3?)\s|writefile .*\.py\s))");
  static const RE2 line_magic(R"([%!?]|[\w., ]+= *[%!]|[\w.]+\?)");
  static const RE2 definition(R"((?m)^(class|def) )");
  if (RE2::PartialMatch(text, cell_magic) && !RE2::PartialMatch(text, python_magic))
    return std::nullopt;
  std::size_t checked = 0;
  std::size_t lookalikes = 0;
  bool continued = false;
  for (std::size_t at = 0; at < text.size() && lookalikes < kMostLookalikes;
       at = next_line(text, at)) {
    const std::size_t end = line_end(text, at);
    if (!continued && !line_magic.Match(text, at, end, RE2::ANCHOR_START, nullptr, 0)) continue;
    // Within a string or brackets, such a line is Python.
    if (!lexes(Span{checked, at}.of(text))) {
      ++lookalikes;
      continue;
    }
    continued = end > at && text[end - 1] == '\\';
    text.replace(at, end - at, end - at, '#');
    checked = at;
  }
  if (!RE2::PartialMatch(text, definition) && !lexes(text)) return std::nullopt;
  return text;
}

// The Python cells, joined.
class Module {
 public:
  explicit Module(std::string_view notebook) : cells_(code_cells_of(notebook)) {
    for (const CodeCell& cell : cells_) {
      const std::optional<std::string> python = python_of(cell.text());
      if (!python) continue;
      parts_.push_back({text_.size(), &cell});
      text_ += *python + '\n';
    }
  }
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;

  [[nodiscard]] const std::string& text() const { return text_; }

  [[nodiscard]] std::size_t in_notebook(std::size_t offset) const {
    if (parts_.empty() || offset < parts_.front().begin) return 0;
    const auto& [begin, cell] = part_at(offset);
    return cell->in_notebook(std::min(offset - begin, cell->text().size()));
  }

  [[nodiscard]] Edit in_notebook(Edit edit) const {
    const auto& [begin, cell] = part_at(edit.span.begin);
    const std::size_t size = cell->text().size();
    // The line end that joins the cells is not the notebook's.
    if (edit.span.end - begin > size && edit.text.ends_with('\n')) edit.text.pop_back();
    edit.span = {std::min(edit.span.begin - begin, size), std::min(edit.span.end - begin, size)};
    return cell->in_notebook(edit);
  }

 private:
  struct Part {
    std::size_t begin;
    const CodeCell* cell;
  };

  [[nodiscard]] const Part& part_at(std::size_t offset) const {
    return *std::prev(std::ranges::upper_bound(parts_, offset, {}, &Part::begin));
  }

  std::vector<CodeCell> cells_;
  std::vector<Part> parts_;
  std::string text_ = "\n\n";  // So that no cell can declare an encoding.
};

}  // namespace

SourceOutcome transform_notebook(std::string_view notebook, const Transform& transform) {
  const Module module(notebook);
  const std::string& code = module.text();
  SourceOutcome outcome = transform(code);

  std::vector<std::size_t> starts;
  for (std::size_t at = 0; at < code.size(); at = next_line(code, at)) starts.push_back(at);
  LineTable lines(notebook);
  outcome.relocate([&](Location at) {
    if (at.line == 0) return at;
    const std::size_t offset = starts[std::min(at.line, starts.size()) - 1] + at.column - 1;
    return lines.locate(module.in_notebook(offset));
  });
  if (outcome.edits.empty()) return outcome;

  const auto crosses_cells = [] {
    return Error(codes::kSelfCheck, "the change does not lie within the notebook's cells");
  };
  for (Edit& edit : outcome.edits) {
    if (edit.span.begin < starts[2]) throw crosses_cells();
    edit = module.in_notebook(std::move(edit));
  }
  std::string result = apply_edits(notebook, outcome.edits);
  if (Module(result).text() != outcome.text) throw crosses_cells();
  outcome.text = std::move(result);
  return outcome;
}

}  // namespace epweave
