#include "rewrite/statement_printer.h"

#include <algorithm>
#include <utility>

#include "text/lines.h"
#include "text/strings.h"

namespace epweave {

std::size_t header_end(const SourceIndex& index, const Node& block) {
  return index.masked().rfind(':', block.children.front()->span.begin - 1) + 1;
}

void StatementPrinter::line(std::string_view indent, std::string_view text) {
  output_ += concat(indent, text, newline_);
  at_block_start_ = text.ends_with(':');
}

void StatementPrinter::substitute(Span span, Renderer renderer) {
  const auto after = std::ranges::find_if(substitutions_, [&](const auto& other) {
    return other.first.begin > span.begin ||
           (other.first.begin == span.begin && other.first.end < span.end);
  });
  substitutions_.emplace(after, span, std::move(renderer));
}

std::string StatementPrinter::render(Span span, const std::string& indent) const {
  std::string text;
  for (const auto& [replaced, renderer] : substitutions_) {
    if (!span.contains(replaced)) continue;
    text += reindented({span.begin, replaced.begin}, indent) + renderer(indent);
    span.begin = replaced.end;
  }
  return text + reindented(span, indent);
}

std::string StatementPrinter::reindented(Span span, const std::string& indent) const {
  const std::string_view source = index_.source().substr(0, span.end);
  const std::string_view old_indent = index_.indent_of(index_.lines()[index_.line_at(span.begin)]);
  std::string text;
  for (std::size_t at = span.begin; at < span.end;) {
    const std::size_t next = next_line(source, at);
    text += source.substr(at, next - at);
    at = next;
    if (at < span.end && !index_.inside_string(at) && !is_blank_line(index_.source(), at) &&
        source.substr(at).starts_with(old_indent)) {
      text += indent;
      at += old_indent.size();
    }
  }
  return text;
}

void StatementPrinter::comments_above(const Node& statement, const std::string& indent) {
  const std::size_t begin = index_.with_star(statement).begin;
  const std::size_t number = index_.line_at(begin);
  const LogicalLine& logical = index_.lines()[number];
  if (logical.code.begin != begin) return;
  const std::string_view source = index_.source();
  bool gap = false;
  const auto close_gap = [&] {
    if (std::exchange(gap, false) && !at_block_start_) line({}, {});
  };
  for (std::size_t at = index_.lines()[number - 1].whole.end; at < logical.whole.begin;
       at = next_line(source, at)) {
    if (is_blank_line(source, at)) {
      gap = true;
    } else {
      close_gap();
      line(indent, index_.comments_in({at, logical.whole.begin}).front().of(source));
    }
  }
  close_gap();
}

std::string StatementPrinter::comment_after(std::size_t code_end) const {
  const LogicalLine& logical = index_.lines()[index_.line_at(code_end - 1)];
  const std::string_view rest = Span{code_end, logical.code.end}.of(index_.masked());
  const auto comments = index_.comments_in({code_end, logical.whole.end});
  if (comments.empty() || rest.find_first_not_of("; ") != std::string_view::npos) return {};
  return concat("  ", comments.back().of(index_.source()));
}

void StatementPrinter::copy(const Node& statement, const std::string& indent) {
  comments_above(statement, indent);
  copy_without_comments_above(statement, indent);
}

void StatementPrinter::copy_without_comments_above(const Node& statement,
                                                   const std::string& indent) {
  const auto& parts = statement.children;
  if (statement.is("decorated_definition")) {
    copy_without_comments_above(*parts.front(), indent);
    std::for_each(parts.begin() + 1, parts.end(), [&](const Node* part) { copy(*part, indent); });
    return;
  }
  const auto block =
      std::ranges::find_if(parts, [](const Node* part) { return part->is("block"); });
  Span text = index_.with_star(statement);
  if (statement.is("decorator")) text.end = index_.lines()[index_.line_at(text.begin)].code.end;
  if (block != parts.end()) text.end = header_end(index_, **block);
  line(indent, render(text, indent) + comment_after(text.end));
  if (block == parts.end()) return;
  at_block_start_ = true;
  for (const Node* inner : (*block)->children) print(*inner, indent + unit_);
  std::for_each(block + 1, parts.end(), [&](const Node* clause) { copy(*clause, indent); });
}

}  // namespace epweave
