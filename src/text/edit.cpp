#include "text/edit.h"

#include <algorithm>
#include <utility>

#include "text/strings.h"

namespace epweave {
namespace {

std::string describe(const Edit& edit) {
  return concat("the edit of bytes ", edit.span.begin, "..", edit.span.end);
}

}  // namespace

std::vector<Edit> sorted_edits(std::vector<Edit> edits) {
  std::ranges::stable_sort(
      edits, {}, [](const Edit& edit) { return std::pair(edit.span.begin, edit.span.end); });
  for (std::size_t i = 1; i < edits.size(); ++i) {
    if (edits[i].span.begin < edits[i - 1].span.end) {
      throw EditConflict(concat(describe(edits[i - 1]), " overlaps ", describe(edits[i])));
    }
  }
  return edits;
}

std::string apply_edits(std::string_view source, std::vector<Edit> edits) {
  std::string result;
  result.reserve(source.size());
  std::size_t copied = 0;
  for (const Edit& edit : sorted_edits(std::move(edits))) {
    if (edit.span.end > source.size() || edit.span.end < edit.span.begin) {
      throw EditConflict(concat(describe(edit), " lies outside the text"));
    }
    result += source.substr(copied, edit.span.begin - copied);
    result += edit.text;
    copied = edit.span.end;
  }
  result += source.substr(copied);
  return result;
}

}  // namespace epweave
