#include "rewrite/layout.h"

#include <algorithm>

#include "text/lines.h"
#include "text/strings.h"

namespace epweave {
namespace {

constexpr std::size_t kNarrowest = 88;  // black's and ruff's default.
constexpr std::size_t kWidest = 120;

}  // namespace

std::string Layout::call(std::string_view indent, std::string_view head,
                         const std::vector<std::string>& arguments) const {
  const std::string flat = join(arguments, ", ");
  if (indent.size() + head.size() + flat.size() + 2 <= width) return concat(head, '(', flat, ')');
  const std::string inner = concat(newline, indent, unit);
  const bool one_line = indent.size() + unit.size() + flat.size() <= width;
  return concat(head, '(', inner, one_line ? flat : join(arguments, ',' + inner) + ',', newline,
                indent, ')');
}

Layout layout_of(const SourceIndex& index, const FunctionInfo& function) {
  const Definition& definition = *function.definition;
  const auto indent_of = [&](std::size_t line) { return index.indent_of(index.lines()[line]); };
  const auto step = [](std::string_view outer, std::string_view inner) {
    return std::string(inner.starts_with(outer) && inner != outer ? inner.substr(outer.size())
                                                                  : "    ");
  };
  const std::string_view own = indent_of(definition.header_line);
  Layout layout;
  if (definition.end_line > definition.header_line + 1) {
    layout.body_indent = indent_of(definition.header_line + 1);
    layout.unit = step(own, layout.body_indent);
  } else {
    layout.unit =
        step(definition.parent == nullptr ? own : indent_of(definition.parent->header_line), own);
    layout.body_indent = concat(own, layout.unit);
  }
  const std::string_view source = index.source();
  layout.newline = newline_near(source, index.lines()[definition.header_line].code.end);
  layout.width = kNarrowest;
  for (std::size_t at = definition.span.begin; at < definition.span.end;
       at = next_line(source, at)) {
    layout.width = std::clamp(line_end(source, at) - at, layout.width, kWidest);
  }
  return layout;
}

}  // namespace epweave
