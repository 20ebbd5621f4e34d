#include "rewrite/fingerprint.h"

#include <algorithm>
#include <charconv>
#include <cstdint>

#include "rewrite/source_format.h"
#include "syntax/nodes.h"
#include "syntax/normal_form.h"
#include "text/hash.h"
#include "text/strings.h"

namespace epweave {

FunctionForm form_of(const SourceIndex& index, const FunctionInfo& function) {
  const Definition& definition = *function.definition;
  const Node& parameters = function.node->get("parameters");
  const Span header{function.node->span.begin, function.body().children.front()->span.begin};
  const bool one_line = definition.end_line == definition.header_line + 1;
  const std::size_t body_begin =
      one_line ? header.end : index.lines()[definition.header_line].whole.end;

  FunctionForm form;
  form.head.code = normal_type_parameters(index, *function.node) + normal_form(index, parameters);
  if (const Node* result = function.node->find("return_type"))
    form.head.code += normal_form(index, *result);
  form.head.comments = comments_of(index, {header.begin, body_begin});
  for (const Node* statement : function.body().children) {
    (statement == function.docstring ? form.head : form.body).code +=
        normal_form(index, *statement);
  }
  const auto marker = find_marker(index, definition);
  form.body.comments =
      comments_of(index, {body_begin, definition.span.end}, marker ? marker->span : Span{});
  return form;
}

// A formatter can join a plain comment to a tool's, so each is looked for among all.
bool PartForm::matches(const PartForm& other) const {
  const auto holds = [](const Comments& all, const Pieces& wanted) {
    return std::ranges::includes(merged(all.plain, all.for_tools), wanted);
  };
  return code == other.code && holds(comments, other.comments.plain) &&
         holds(other.comments, comments.plain);
}

std::string PartForm::fingerprint(const Pieces& for_tools) const {
  const std::uint64_t hash = fnv1a(code + join(merged(comments.plain, for_tools), ""));
  const std::string digits = hex_digits(hash ^ (hash >> 32U), 6);
  return {digits.rbegin(), digits.rend()};
}

std::string marker_text(std::string_view original, const FunctionForm& form) {
  return concat(format::kMarkerStart, original, format::kMarkerAdvice, " v", format::kVersion, ' ',
                form.head.fingerprint(), '-', form.body.fingerprint());
}

std::optional<Marker> find_marker(const SourceIndex& index, const Definition& function) {
  if (function.is_class || function.end_line == function.header_line + 1) return std::nullopt;
  // It stands before the first statement, or before the one after the docstring.
  const std::size_t last = std::min(function.header_line + 2, function.end_line - 1);
  const Span place{index.lines()[function.header_line].whole.end, index.lines()[last].whole.begin};
  for (const Span comment : index.comments_in(place)) {
    std::string_view text = comment.of(index.source());
    if (!text.starts_with(format::kMarkerStart)) continue;
    text.remove_prefix(format::kMarkerStart.size());
    Marker marker;
    marker.span = comment;
    marker.addition = {comment.end, comment.end};
    marker.original = text.substr(0, text.find_first_of("; "));
    text.remove_prefix(marker.original.size());
    if (!text.starts_with(format::kMarkerAdvice)) return marker;
    text.remove_prefix(format::kMarkerAdvice.size());
    const auto words = words_in(text, {0, text.size()});
    if (words.size() < 3 || text[words[0].begin] != 'v') return marker;
    std::from_chars(&text[words[0].begin + 1], &text[words[0].end], marker.version);
    marker.head = words[1].of(text);
    marker.body = words[2].of(text);
    marker.addition.begin -= text.size() - words[2].end;
    return marker;
  }
  return std::nullopt;
}

}  // namespace epweave
