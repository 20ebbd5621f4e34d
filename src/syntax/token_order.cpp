#include "syntax/token_order.h"

#include <algorithm>
#include <initializer_list>

#include "contract/error.h"
#include "syntax/keywords.h"
#include "text/strings.h"

namespace epweave {
namespace {

[[noreturn, gnu::cold]] void bad_order(std::size_t offset, std::string_view cause) {
  throw SourceError(codes::kSyntax, offset, std::string(cause));
}

}  // namespace

void TokenOrder::operand(std::size_t offset, Last kind) {
  const bool joined_strings = last_ == Last::kString && kind == Last::kString;
  if (after_operand() && last_ != Last::kSoftKeyword && !joined_strings) {
    bad_order(offset, "two expressions follow each other with nothing between them");
  }
  last_ = kind;
}

void TokenOrder::word(std::string_view text, std::size_t offset) {
  const WordKind kind = kKeywords.kind_of(text);
  if (kind >= WordKind::kKeyword) {
    if (last_ == Last::kStart) {
      needs_colon_ = kind == WordKind::kBlockKeyword || kind == WordKind::kDefiner;
    }
    last_ = kind == WordKind::kImport ? Last::kImport : Last::kOther;
    if (kind == WordKind::kDefiner) last_ = Last::kDefiner;
  } else if (last_ == Last::kDefiner) {
    last_ = Last::kDefinedName;
  } else {
    operand(offset, kind == WordKind::kSoftKeyword ? Last::kSoftKeyword : Last::kOperand);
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
      throw SourceError(codes::kTruncated, offset, "the file ends within a statement");
    }
    bad_order(offset, needs_colon_ ? "a ':' is missing" : "the statement ends in an operator");
  }
  last_ = Last::kStart;
}

}  // namespace epweave
