#include "engine/notebook_cells.h"

#include <re2/re2.h>

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "contract/error.h"
#include "text/strings.h"

namespace epweave {
namespace {

std::size_t character_length(std::string_view text) {
  return std::max(std::countl_one(static_cast<unsigned char>(text.front())), 1);
}

// The length of the escape or UTF-8 character that starts valid JSON text.
std::size_t unit_length(std::string_view text) {
  if (text.front() == '\\') {
    if (text[1] != 'u') return 2;
    static const RE2 pair(R"((?i)\\ud[89ab]..\\ud[c-f]..)");
    return RE2::FullMatch(text.substr(0, 12), pair) ? 12 : 6;
  }
  return character_length(text);
}

std::string decoded(std::string_view spelled) {
  if (spelled.find('\\') == std::string_view::npos) return std::string(spelled);
  const auto value = nlohmann::json::parse(concat('"', spelled, '"'), nullptr, false);
  return value.is_string() ? value.get<std::string>() : "\uFFFD";
}

// Jupyter writes with Python's json, which allows NaN, infinities and half a surrogate pair.
bool is_json(std::string text) {
  static const RE2 number("NaN|-?Infinity", RE2::Latin1);
  static const RE2 surrogate(R"(\\u[dD])", RE2::Latin1);
  RE2::GlobalReplace(&text, number, "[]");
  RE2::GlobalReplace(&text, surrogate, R"(\\u0)");
  return text.find('\0') == std::string::npos && nlohmann::json::accept(text);
}

// Steps through JSON that is known to be valid. nlohmann does not tell where a value lies.
class Cursor {
 public:
  explicit Cursor(std::string_view text) : text_(text), at_(line_begin(text, 0)) {}

  char peek() {
    at_ = text_.find_first_not_of(" \t\r\n,:", at_);
    return text_[at_];
  }

  Span string() {
    peek();
    const std::size_t begin = ++at_;
    while (text_[at_ = text_.find_first_of("\"\\", at_)] == '\\') at_ += 2;
    return {begin, at_++};
  }

  void skip() {
    std::size_t depth = 0;
    do {
      const char byte = peek();
      if (byte == '"') {
        string();
      } else if (byte == '[' || byte == '{') {
        ++depth;
        ++at_;
      } else if (byte == ']' || byte == '}') {
        --depth;
        ++at_;
      } else {
        at_ = text_.find_first_of(",]}", at_);
      }
    } while (depth > 0);
  }

  // `read` takes each item of the list, or each key and value of the object.
  void each(char opening, std::string_view what, const auto& read) {
    expect(opening, what);
    for (++at_; peek() != ']' && peek() != '}';) read();
    ++at_;
  }

  void expect(char opening, std::string_view what) {
    if (peek() == opening) return;
    throw Error(codes::kBadNotebook, concat("expected ", what), LineTable(text_).locate(at_));
  }

 private:
  std::string_view text_;
  std::size_t at_;
};

void read_cell(std::string_view notebook, Cursor& cursor, std::vector<CodeCell>& cells) {
  bool is_code = false;
  std::vector<Span> strings;
  cursor.each('{', "a cell", [&] {
    const std::string key = decoded(cursor.string().of(notebook));
    if (key == "cell_type" && cursor.peek() == '"') {
      is_code = decoded(cursor.string().of(notebook)) == "code";
    } else if (key != "source") {
      cursor.skip();
    } else if (cursor.peek() == '"') {
      strings = {cursor.string()};
    } else {
      strings.clear();
      cursor.each('[', "the lines of a cell", [&] {
        cursor.expect('"', "a line of a cell");
        strings.push_back(cursor.string());
      });
    }
  });
  if (is_code && !strings.empty()) cells.emplace_back(notebook, strings);
}

}  // namespace

CodeCell::CodeCell(std::string_view notebook, const std::vector<Span>& strings)
    : notebook_(notebook) {
  for (const Span string : strings) {
    for (std::size_t at = string.begin; at < string.end;) {
      const std::string_view unit = notebook.substr(at, unit_length(notebook.substr(at)));
      text_ += unit == "\\n" ? "\n" : decoded(unit);
      origins_.resize(text_.size(), static_cast<std::uint32_t>(at));
      at += unit.size();
    }
  }
  origins_.push_back(static_cast<std::uint32_t>(strings.back().end));
}

Edit CodeCell::in_notebook(const Edit& edit) const {
  // A line end's spelling includes what leads to the next string of the list, if anything does.
  std::unordered_map<std::string_view, std::string_view> spellings;
  for (std::size_t at = 0; at < text_.size();) {
    const std::string_view character =
        std::string_view(text_).substr(at, character_length(std::string_view(text_).substr(at)));
    const std::string_view rest = notebook_.substr(origins_[at]);
    const std::size_t next = at + character.size();
    spellings.try_emplace(
        character,
        rest.substr(0, character == "\n" ? origins_[next] - origins_[at] : unit_length(rest)));
    at = next;
  }
  std::string spelled;
  for (std::string_view rest = edit.text; !rest.empty();) {
    const std::string_view character = rest.substr(0, character_length(rest));
    if (const auto known = spellings.find(character); known != spellings.end()) {
      spelled += known->second;
    } else {
      const std::string quoted = nlohmann::json(character).dump();
      spelled.append(quoted, 1, quoted.size() - 2);
    }
    rest.remove_prefix(character.size());
  }
  return {{origins_[edit.span.begin], origins_[edit.span.end]}, spelled};
}

std::vector<CodeCell> code_cells_of(std::string_view notebook) {
  if (!is_json(std::string(notebook))) {
    throw Error(codes::kBadNotebook, "this is not JSON in UTF-8");
  }
  std::vector<CodeCell> cells;
  bool has_cells = false;
  Cursor cursor(notebook);
  cursor.each('{', "an object", [&] {
    if (decoded(cursor.string().of(notebook)) != "cells") return cursor.skip();
    has_cells = true;
    cells.clear();
    cursor.each('[', "a list of cells", [&] { read_cell(notebook, cursor, cells); });
  });
  if (!has_cells) throw Error(codes::kBadNotebook, "the file has no `cells`");
  return cells;
}

}  // namespace epweave
