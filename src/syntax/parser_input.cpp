#include "syntax/parser_input.h"

#include "syntax/keywords.h"
#include "text/strings.h"

namespace epweave {
namespace {

std::size_t end_of_word(std::string_view masked, std::size_t at) {
  const bool number = is_digit(masked[at]);
  while (at < masked.size() && (is_word_byte(masked[at]) || (number && masked[at] == '.'))) ++at;
  return at;
}

bool name_follows(std::string_view masked, std::size_t at) {
  at = masked.find_first_not_of(' ', at);
  return at < masked.size() && is_word_byte(masked[at]) &&
         kKeywords.kind_of(Span{at, end_of_word(masked, at)}.of(masked)) < WordKind::kKeyword;
}

// Whether the word is more than a name. The shortest may be a string's prefix.
bool spelling_matters(std::string_view masked, Span word, Span code) {
  const std::string_view text = word.of(masked);
  if (text.size() <= 2 || is_digit(text.front())) return true;
  const WordKind kind = kKeywords.kind_of(text);
  if (kind != WordKind::kSoftKeyword) return kind != WordKind::kName;
  if (text == "type") return name_follows(masked, word.end);
  return word.begin == code.begin && (text == "case" || code.of(masked).ends_with(':'));
}

}  // namespace

ParserInput::ParserInput(std::string_view masked, std::span<const LogicalLine> lines) {
  const std::size_t end = lines.empty() ? 0 : lines.back().whole.end;
  if (!lines.empty()) origins_.reserve((end - lines.front().whole.begin) / 2);
  for (const LogicalLine& line : lines) {
    for (std::size_t depth = lines.front().depth; depth < line.depth; ++depth) {
      add(' ', line.whole.begin);
    }
    add_code(masked, line.code);
    add('\n', line.code.end);
  }
  origins_.push_back(static_cast<std::uint32_t>(end));
}

void ParserInput::add(char byte, std::size_t origin) {
  text_ += byte;
  origins_.push_back(static_cast<std::uint32_t>(origin));
}

void ParserInput::add_code(std::string_view masked, Span code) {
  masked = masked.substr(0, code.end);
  // A star that starts the line is masked as a space, which must not count as indentation.
  for (std::size_t at = masked.find_first_not_of(' ', code.begin); at < code.end;) {
    if (!is_word_byte(masked[at])) {
      add(traded(masked[at]), at);
      at = masked[at] == ' ' ? masked.find_first_not_of(' ', at) : at + 1;
      continue;
    }
    const Span word{at, end_of_word(masked, at)};
    if (spelling_matters(masked, word, code)) {
      for (; at < word.end; ++at) add(masked[at], at);
    } else {
      add('x', at);
      at = word.end;
    }
  }
}

}  // namespace epweave
