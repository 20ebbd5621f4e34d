#include "engine/notebook.h"

#include <re2/re2.h>

#include <algorithm>

#include "contract/error.h"
#include "engine/notebook_cells.h"
#include "syntax/lexer.h"
#include "text/strings.h"

namespace epweave {
namespace {

constexpr std::size_t kMostPasses = 100;  // Over one cell, to tell magics from lookalikes.

bool lexes(std::string_view text) {
  try {
    lex(concat("\n\n", text));  // So that the cell cannot declare an encoding.
    return true;
  } catch (const SourceError&) {
    return false;
  }
}

// At the same offsets, each of IPython's own lines becomes a name made of underscores.
std::string without_magics(std::string text) {
  static const RE2 line_magic(R"([%!?]|[\w., ]+= *[%!]|[\w.]+\?)");
  std::size_t checked = 0;
  std::size_t passes = 0;
  bool continued = false;
  for (std::size_t at = 0; at < text.size() && passes < kMostPasses; at = next_line(text, at)) {
    const std::size_t end = line_end(text, at);
    const std::size_t first = std::min(text.find_first_not_of(" \t", at), end);
    if (!continued) {
      if (!line_magic.Match(text, first, end, RE2::ANCHOR_START, nullptr, 0)) continue;
      // Where no statement can stand, as within a string or brackets, such a line is Python.
      const bool is_magic = lexes(concat(Span{checked, first}.of(text), '_'));
      if (is_magic && first == at) {
        checked = at;
      } else {
        ++passes;
      }
      if (!is_magic) continue;
    }
    const char filler = continued ? '#' : '_';
    continued = end > first && text[end - 1] == '\\';
    text.replace(first, end - first, end - first, filler);
  }
  return text;
}

// Nothing if the cell is in another language, or if it cannot be read and has no sign of a block.
std::optional<std::string> python_of(const std::string& cell, const Transform& transform) {
  static const RE2 cell_magic(R"(\A\s*%%)");
  static const RE2 python_magic(
      R"(\A\s*%%((time|timeit|capture|prun|debug|python3?)\s|writefile .*\.py\s))");
  static const RE2 definition(R"((?m)^\s*class \S+\s*[(:\[]|MethodType|_ep_format)");
  if (RE2::PartialMatch(cell, cell_magic) && !RE2::PartialMatch(cell, python_magic))
    return std::nullopt;
  std::string text = without_magics(cell);
  if (lexes(text)) return text;
  // The transform passes over a text with no sign of experts, and fails on this one otherwise.
  if (RE2::PartialMatch(text, definition) && transform(concat("\n\n", text)).failed()) return text;
  return std::nullopt;
}

// The Python cells, joined.
class Module {
 public:
  Module(std::string_view notebook, const Transform& transform) : cells_(code_cells_of(notebook)) {
    for (const CodeCell& cell : cells_) {
      const std::optional<std::string> python = python_of(cell.text(), transform);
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
  const Module module(notebook, transform);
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
  static const RE2 masked_magic(R"((?m)^[ \t]+__+\r?$)");
  for (Edit& edit : outcome.edits) {
    if (RE2::PartialMatch(edit.text, masked_magic)) {
      throw Error(codes::kMethodShape, "a method that has to be copied holds a `%` or `!` line",
                  lines.locate(module.in_notebook(edit.span.begin)));
    }
    if (edit.span.begin < starts[2]) throw crosses_cells();
    edit = module.in_notebook(std::move(edit));
  }
  std::string result = apply_edits(notebook, outcome.edits);
  if (Module(result, transform).text() != outcome.text) throw crosses_cells();
  outcome.text = std::move(result);
  return outcome;
}

}  // namespace epweave
