#include "rewrite/elision.h"

#include <algorithm>

#include "rewrite/fingerprint.h"
#include "text/strings.h"

namespace epweave {

std::vector<Edit> elide_untouched(const SourceIndex& index, std::span<const Edit> edits) {
  const auto touched = [&](Span span) {
    const auto first = std::ranges::upper_bound(edits, span.begin, {},
                                                [](const Edit& edit) { return edit.span.end; });
    return first != edits.end() && first->span.begin < span.end;
  };
  std::vector<Edit> cuts;
  for (const Definition& definition : index.definitions()) {
    if (!cuts.empty() && cuts.back().span.contains(definition.span)) continue;
    const std::size_t header = definition.header_line;
    if (definition.is_class) {
      if (index.lines()[header].depth == 0 && !touched(definition.span))
        cuts.push_back({definition.span, ""});
    } else if (definition.end_line > header + 1 && !find_marker(index, definition)) {
      const LogicalLine& first = index.lines()[header + 1];
      const Span body{first.whole.begin, definition.span.end};
      if (!touched(body)) cuts.push_back({body, concat(index.indent_of(first), "pass\n")});
    }
  }
  return cuts;
}

std::vector<Edit> elide_branches(const SourceIndex& index) {
  std::vector<Edit> cuts;
  for (const Definition& definition : index.definitions()) {
    const auto marker = find_marker(index, definition);
    if (!marker || (!cuts.empty() && cuts.back().span.contains(definition.span))) continue;
    const std::string_view indent = index.indent_of(index.lines()[definition.header_line + 1]);
    cuts.push_back({{marker->span.end, definition.span.end}, concat('\n', indent, "pass\n")});
  }
  return cuts;
}

}  // namespace epweave
