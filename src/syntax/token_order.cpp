#include "syntax/token_order.h"

#include <algorithm>
#include <initializer_list>

#include "syntax/source_error.h"
#include "text/strings.h"

namespace epweave {
namespace {

[[noreturn]] void bad_order(std::size_t offset, const std::string& cause) {
  throw SourceError(SourceError::Kind::kSyntax, offset, cause);
}

// None, True and False are left out: they stand where a name can.
bool is_keyword(std::string_view word) {
  switch (word.size()) {
    case 2:
      return word == "if" || word == "in" || word == "is" || word == "or" || word == "as";
    case 3:
      return word == "def" || word == "for" || word == "not" || word == "and" || word == "del" ||
             word == "try";
    case 4:
      return word == "else" || word == "elif" || word == "from" || word == "with" || word == "pass";
    case 5:
      return word == "class" || word == "raise" || word == "while" || word == "break" ||
             word == "yield" || word == "async" || word == "await";
    case 6:
      return word == "return" || word == "import" || word == "assert" || word == "except" ||
             word == "lambda" || word == "global";
    case 7:
      return word == "finally";
    default:
      return word == "continue" || word == "nonlocal";
  }
}

bool opens_block(std::string_view word) {
  return is_one_of(word, {"async", "class", "def", "elif", "else", "except", "finally", "for", "if",
                          "try", "while", "with"});
}

}  // namespace

bool TokenOrder::after_operand() const {
  return last_ == Last::kOperand || last_ == Last::kString || last_ == Last::kSoftKeyword ||
         last_ == Last::kDefinedName;
}

void TokenOrder::operand(std::size_t offset, Last kind) {
  const bool joined_strings = last_ == Last::kString && kind == Last::kString;
  if (after_operand() && last_ != Last::kSoftKeyword && !joined_strings) {
    bad_order(offset, "two expressions follow each other with nothing between them");
  }
  last_ = kind;
}

void TokenOrder::word(std::string_view text, std::size_t offset) {
  if (is_keyword(text)) {
    if (last_ == Last::kStart) needs_colon_ = opens_block(text);
    last_ = text == "import" ? Last::kImport : Last::kOther;
    if (is_one_of(text, {"def", "class"})) last_ = Last::kDefiner;
  } else if (last_ == Last::kDefiner) {
    last_ = Last::kDefinedName;
  } else {
    const bool soft = text == "match" || text == "case" || text == "type";
    operand(offset, soft ? Last::kSoftKeyword : Last::kOperand);
  }
}

void TokenOrder::number(std::string_view text, std::size_t offset) {
  operand(offset, Last::kOperand);
  // `1if x else 2` is still valid.
  for (const std::string_view keyword : {"and", "else", "for", "if", "in", "is", "not", "or"}) {
    if (text.ends_with(keyword)) last_ = Last::kOther;
  }
}

void TokenOrder::string(std::size_t offset) { operand(offset, Last::kString); }

void TokenOrder::symbol(std::string_view text, std::size_t offset, std::size_t bracket_depth) {
  const auto unexpected = [&] { bad_order(offset, concat("'", text, "' cannot stand here")); };
  const char only = text.size() == 1 ? text.front() : '\0';
  if (only == ',') {
    if (last_ == Last::kOperator || last_ == Last::kComma || last_ == Last::kStart) unexpected();
    last_ = Last::kComma;
  } else if (only == ')' || only == ']' || only == '}') {
    if (last_ == Last::kOperator) unexpected();
    last_ = Last::kOperand;
  } else if (only == '(' || only == '[' || only == '{' || only == ':' || only == ';') {
    if (text == ":" && bracket_depth == 0) needs_colon_ = false;
    last_ = Last::kOther;
  } else if (text == "...") {
    last_ = Last::kSoftKeyword;  // Either a value or the dots of a relative import.
  } else if (text == ".") {
    last_ = Last::kOperator;
  } else if ((only == '*' || only == '/') && !after_operand()) {
    if (text == "/" && last_ != Last::kComma) unexpected();
    last_ = Last::kOther;  // Unpacking, or a marker among parameters.
  } else {
    const bool after_bare_tuple = text == "=" && last_ == Last::kComma;
    if (!after_operand() && !after_bare_tuple && !is_one_of(text, {"+", "-", "~", "**", "@"}))
      unexpected();
    last_ = Last::kOperator;
  }
}

void TokenOrder::end_line(std::size_t offset, bool at_end_of_file) {
  if (last_ == Last::kOperator || needs_colon_) {
    if (at_end_of_file) {
      throw SourceError(SourceError::Kind::kTruncated, offset, "the file ends within a statement");
    }
    bad_order(offset, needs_colon_ ? "a ':' is missing" : "the statement ends in an operator");
  }
  last_ = Last::kStart;
}

}  // namespace epweave
