#include "rewrite/class_header.h"

#include <algorithm>
#include <utility>

#include "contract/error.h"
#include "rewrite/description.h"
#include "rewrite/source_format.h"
#include "rewrite/tool_comments.h"
#include "rewrite/wrapper.h"
#include "syntax/nodes.h"
#include "text/lines.h"
#include "text/strings.h"

namespace epweave {
namespace {

constexpr std::string_view kConstants = "__constants__";

const Node* assignment_in(const Node& statement) {
  if (!statement.is("expression_statement")) return nullptr;
  const Node* assignment = statement.children.front();
  return assignment->is("assignment") && assignment->find("right") != nullptr ? assignment
                                                                              : nullptr;
}

std::string_view assigned_name(const Node& statement) {
  const Node* assignment = assignment_in(statement);
  return assignment == nullptr ? std::string_view() : assignment->get("left").text;
}

std::string_view assigned_text(const Node& statement) {
  return unparenthesized(assignment_in(statement)->get("right")).text;
}

// Type checkers allow any use of NotImplemented, and it needs no import.
constexpr std::string_view kPlaceholder = "NotImplemented";

std::string boundary_line() { return concat(format::kBoundary, " = ", kPlaceholder); }

}  // namespace

ClassHeader::ClassHeader(const SourceIndex& index, const ClassInfo& info)
    : index_(index), info_(info) {
  const auto& body = info.node->get("body").children;
  const auto version =
      std::ranges::find(body, format::kVersionAttribute,
                        [](const Node* statement) { return assigned_name(*statement); });
  if (version != body.end()) {
    const std::string_view number = assigned_text(**version);
    if (number.find_first_not_of("0123456789") == std::string_view::npos &&
        (number.size() != 1 || number == "0" || number.front() - '0' > format::kNewestFormat)) {
      throw Refusal(codes::kNewerFormat, (*version)->span.begin,
                    concat("the class is in format ", number, ", and this epweave knows format ",
                           format::kNewestFormat));
    }
  }
  for (const Node* statement : body) {
    const std::string_view name = assigned_name(*statement);
    const bool ours =
        name == kConstants
            ? statement->text.find(format::kToggle) != std::string_view::npos
            : is_one_of(name, {format::kToggle, format::kVersionAttribute,
                               format::kRegionsAttribute, format::kBoundariesAttribute});
    const bool placeholder = name == format::kBoundary && assigned_text(*statement) == kPlaceholder;
    if ((ours || placeholder) && version != body.end()) {
      statements_.push_back(statement);
    } else if (name == kConstants) {
      own_constants_ = statement;
    } else if (statement->text.starts_with(format::kBoundary)) {
      own_boundary_ = true;
    }
  }
}

const LogicalLine& ClassHeader::line_of(const Node& statement) const {
  return index_.lines()[index_.line_at(statement.span.begin)];
}

StandingFacts ClassHeader::standing() const {
  const auto table = [&](std::string_view attribute) {
    const auto found = std::ranges::find(
        statements_, attribute, [](const Node* statement) { return assigned_name(*statement); });
    return found == statements_.end() ? std::string_view() : (*found)->text;
  };
  return read_description(table(format::kRegionsAttribute), table(format::kBoundariesAttribute));
}

const Node* ClassHeader::edited() const {
  for (const Node* statement : statements_) {
    const LogicalLine& line = line_of(*statement);
    if (line.code != statement->span) {
      throw Refusal(codes::kBrokenSplit, statement->span.begin,
                    concat(quoted(*statement), " shares its line with other code"));
    }
    const bool switched =
        assigned_name(*statement) == format::kToggle && assigned_text(*statement) != "False";
    if (switched || !comments_of(index_, line.whole).plain.empty()) return statement;
  }
  return nullptr;
}

std::vector<std::string> ClassHeader::lines_for(const BlockContract& block) const {
  std::vector<std::string> lines = description_lines(block, "");
  lines.insert(lines.begin(), concat(format::kToggle, " = False"));
  if (!own_boundary_) lines.push_back(boundary_line());
  // TorchScript skips the EP branch only if it knows that the toggle is constant.
  if (uses_torchscript(index_)) {
    lines.push_back(own_constants_ != nullptr
                        ? concat(kConstants, " = (*", kConstants, ", \"", format::kToggle, "\")")
                        : concat(kConstants, " = (\"", format::kToggle, "\",)"));
  }
  return lines;
}

bool ClassHeader::says(const std::vector<std::string>& lines) const {
  std::string text;
  for (const Node* statement : statements_) {
    const Node& value = unparenthesized(assignment_in(*statement)->get("right"));
    text += concat(assigned_name(*statement), '=', without_comments(index_, value.span));
  }
  return same_description(text, join(lines, ""));
}

std::string ClassHeader::with_comments(const std::string& text) const {
  Draft draft(index_, text);
  // mypy holds a tuple to the length that it had in a base class, or on an earlier line.
  const bool inherits = index_.lineage(*info_.definition).size() > 1;
  for (const LogicalLine& line : draft.lines()) {
    const std::string_view code = line.code.of(draft.index().masked());
    const bool extends = own_constants_ != nullptr && code.starts_with(kConstants);
    if (extends || (inherits && code.find('(') != std::string_view::npos)) {
      draft.add(line, pragmas::kOtherType);
    }
  }
  std::vector<Span> old;
  old.reserve(statements_.size());
  for (const Node* statement : statements_) old.push_back(line_of(*statement).whole);
  draft.inherit(index_, old, {});
  return draft.text();
}

void ClassHeader::write(const BlockContract& block, bool regenerated,
                        std::vector<Edit>& edits) const {
  const std::vector<std::string> lines = lines_for(block);
  std::vector<std::string> untyped = lines;
  std::erase(untyped, boundary_line());
  if (says(lines) || (!regenerated && says(untyped))) return;
  const std::size_t class_line = info_.definition->header_line;
  const Node* after =
      own_constants_ != nullptr && uses_torchscript(index_) ? own_constants_ : info_.docstring;
  const LogicalLine& above = after != nullptr ? line_of(*after) : index_.lines()[class_line];
  const std::string_view newline = newline_near(index_.source(), above.code.end);
  std::string text;
  for (const std::string& line : lines) {
    text += concat(index_.indent_of(index_.lines()[class_line + 1]), line, newline);
  }
  text = with_comments(text);
  if (exists()) {
    for (const Node* statement : statements_) {
      edits.push_back({line_of(*statement).whole, std::exchange(text, {})});
    }
  } else if (above.whole.end == line_end(index_.source(), above.code.end)) {
    throw Refusal(codes::kMethodShape, above.code.begin, "`__constants__` ends the file");
  } else {
    edits.push_back({{above.whole.end, above.whole.end},
                     after != nullptr ? concat(newline, text) : concat(text, newline)});
  }
}

// The blank line that was added goes too: the one below if the header opens the class, else above.
void ClassHeader::remove(std::vector<Edit>& edits) const {
  if (!exists()) return;
  const std::string_view source = index_.source();
  std::vector<Span> lines;
  lines.reserve(statements_.size());
  for (const Node* statement : statements_) lines.push_back(line_of(*statement).whole);
  const std::size_t previous = index_.line_at(lines.front().begin) - 1;
  if (previous == info_.definition->header_line) {
    if (is_blank_line(source, lines.back().end))
      lines.back().end = next_line(source, lines.back().end);
  } else {
    const std::size_t gap = index_.lines()[previous].whole.end;
    if (is_blank_line(source, gap)) edits.push_back({{gap, next_line(source, gap)}, ""});
  }
  for (const Span line : lines) edits.push_back({line, ""});
}

}  // namespace epweave
