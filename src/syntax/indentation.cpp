#include "syntax/indentation.h"

#include "contract/error.h"
#include "syntax/bounds.h"
#include "text/strings.h"

namespace epweave {

Indent measure_indent(std::string_view source, std::size_t line_start) {
  Indent indent{.begin = line_start, .end = line_start};
  for (; indent.end < source.size(); ++indent.end) {
    const char byte = source[indent.end];
    if (byte == ' ') {
      ++indent.columns;
    } else if (byte == '\t') {
      indent.columns += 8 - (indent.columns % 8);
    } else if (byte == '\f') {
      indent.begin = indent.end + 1;
      indent.columns = 0;
    } else {
      break;
    }
  }
  return indent;
}

std::size_t IndentationChecker::add(Indent indent, std::string_view code) {
  const auto fail = [&](const char* cause) {
    throw SourceError(codes::kIndentation, indent.end, cause);
  };
  // Lines must compare alike whether a tab is one column or eight.
  const char* const ambiguous = "tabs and spaces are mixed so that the indentation is ambiguous";
  const std::size_t depth_before = open_.size();
  if (indent.columns > open_.back().columns) {
    if (indent.bytes() <= open_.back().bytes()) fail(ambiguous);
    if (!expects_block_) fail("this line is indented, but no block starts above it");
    open_.push_back(indent);
  } else {
    if (expects_block_) fail("an indented block is missing");
    while (indent.columns < open_.back().columns) open_.pop_back();
    if (indent.columns != open_.back().columns) {
      fail("this line's indentation matches no outer level");
    }
    if (indent.bytes() != open_.back().bytes()) fail(ambiguous);
  }
  if (open_.size() > limits::kIndentLevels) {
    throw SourceError(codes::kLimit, indent.end,
                      concat("blocks nest more than ", limits::kIndentLevels, " deep"));
  }
  const bool defines = code.starts_with('@') || code.starts_with("def ") ||
                       code.starts_with("class ") || code.starts_with("async ");
  if (expects_definition_ && (!defines || open_.size() != depth_before)) {
    fail("the decorator above is not followed by a definition at its own indentation");
  }
  expects_block_ = code.ends_with(':');
  expects_definition_ = code.starts_with('@');
  return open_.size() - 1;
}

void IndentationChecker::finish(std::size_t end_of_file) const {
  if (expects_block_ || expects_definition_) {
    throw SourceError(codes::kTruncated, end_of_file, "the file ends where a block should start");
  }
}

}  // namespace epweave
