#include "rewrite/split.h"

#include <algorithm>

#include "contract/error.h"
#include "rewrite/source_format.h"
#include "syntax/normal_form.h"
#include "text/lines.h"
#include "text/strings.h"

namespace epweave {
namespace {

const LogicalLine& def_line(const SourceIndex& index, const FunctionInfo& function) {
  return index.lines()[function.definition->header_line];
}

// Without the decorators.
Span generated_lines(const SourceIndex& index, const Split& split) {
  return {def_line(index, *split.wrapper).whole.begin, split.trailer.empty()
                                                           ? split.wrapper->definition->span.end
                                                           : split.trailer.back().whole.end};
}

std::size_t blank_lines_between(const FunctionInfo& function) {
  return function.definition->parent == nullptr ? 2 : 1;
}

// Drops the whole lines that the edit would write back unchanged at its start.
Edit trimmed(std::string_view source, Edit edit) {
  std::size_t same = 0;
  const std::string_view old = edit.span.of(source);
  while (same < old.size()) {
    const std::size_t next = next_line(old, same);
    if (line_end(old, same) == old.size() || next_line(edit.text, same) != next ||
        old.substr(same, next - same) != std::string_view(edit.text).substr(same, next - same)) {
      break;
    }
    same = next;
  }
  return {{edit.span.begin + same, edit.span.end}, edit.text.substr(same)};
}

// The comments for tools that this part was generated with, if its fingerprint shows that nothing
// else in it has changed since. Either copy may have gained or lost some.
std::optional<Pieces> copied_comments(const PartForm& wrapper, const PartForm& original,
                                      std::string_view fingerprint) {
  const Pieces& present = wrapper.comments.for_tools;
  for (const Pieces& copied : {original.comments.for_tools, without_own_pragmas(present), present,
                               shared(present, original.comments.for_tools), Pieces()}) {
    if (wrapper.fingerprint(copied) == fingerprint) return copied;
  }
  return std::nullopt;
}

// The comments for tools in a wrapper that the user did not put there.
Pieces generated_comments(const SourceIndex& index, const Split& split) {
  const FunctionForm form = form_of(index, *split.wrapper);
  const FunctionForm original = form_of(index, *split.original);
  const Marker marker = split.marker.value_or(Marker());
  const Pieces present = comments_of(index, generated_lines(index, split), marker.span).for_tools;
  // Every wrapper is given one `no cover`, so any that does not meet it there is the user's.
  const Pieces own = except(present, without_own_pragmas(present));
  return merged(except(own, {normal_comment(pragmas::kNoCover)}),
                merged(copied_comments(form.head, original.head, marker.head)
                           .value_or(original.head.comments.for_tools),
                       copied_comments(form.body, original.body, marker.body)
                           .value_or(original.body.comments.for_tools)));
}

}  // namespace

void check_split(const SourceIndex& index, const Split& split) {
  const std::size_t at = split.marker ? split.marker->span.begin : split.wrapper->node->span.begin;
  if (split.marker && split.marker->version > format::kVersion) {
    throw Refusal(codes::kNewerFormat, at,
                  concat("this wrapper is in format ", split.marker->version));
  }
  if (split.original == nullptr || split.original == split.wrapper ||
      find_marker(index, *split.original->definition) ||
      index.indent_of(def_line(index, *split.original)) !=
          index.indent_of(def_line(index, *split.wrapper))) {
    throw Refusal(
        codes::kBrokenSplit, at,
        concat("the original of the generated `", split.wrapper->name, "` is no longer beside it"));
  }
}

void check_undecorated(const Split& split) {
  if (split.original->decorators.empty()) return;
  throw Refusal(codes::kBrokenSplit, split.original->decorators.front()->span.begin,
                concat("a decorator on `", split.original->name,
                       "` would not run under EP; move it to `", split.wrapper->name, '`'));
}

Freshness freshness(const SourceIndex& index, const Split& split, const Wrapper* fresh) {
  const Span trailer{split.wrapper->definition->span.end, generated_lines(index, split).end};
  if (!split.marker || !comments_of(index, trailer).plain.empty()) return Freshness::kEdited;
  const Marker& marker = *split.marker;
  const FunctionForm form = form_of(index, *split.wrapper);
  const bool same_body = fresh != nullptr && form.body.matches(fresh->form.body);
  const bool same = same_body && form.head.matches(fresh->form.head);
  if (same && marker.head == fresh->form.head.fingerprint() &&
      marker.body == fresh->form.body.fingerprint()) {
    return Freshness::kCurrent;
  }
  if (same) {
    const Pieces wanted =
        merged(fresh->form.head.comments.for_tools, fresh->form.body.comments.for_tools);
    const Pieces present = merged(form.head.comments.for_tools, form.body.comments.for_tools);
    const bool same_comments =
        except(wanted, present).empty() &&
        except(without_own_pragmas(generated_comments(index, split)), wanted).empty();
    return same_comments ? Freshness::kOldMarker : Freshness::kStale;
  }
  const FunctionForm original = form_of(index, *split.original);
  const bool head_intact =
      form.head.matches(original.head) || copied_comments(form.head, original.head, marker.head);
  const bool body_intact = same_body || copied_comments(form.body, original.body, marker.body);
  return head_intact && body_intact ? Freshness::kStale : Freshness::kEdited;
}

void carry_head(const SourceIndex& index, const Split& split, std::vector<Edit>& edits) {
  const FunctionInfo& from = *split.wrapper;
  const FunctionInfo& to = *split.original;
  const Marker marker = split.marker.value_or(Marker());
  const FunctionForm form = form_of(index, from);
  const FunctionForm original = form_of(index, to);
  if (form.head.matches(original.head) || original.head.fingerprint() != marker.head ||
      !copied_comments(form.body, original.body, marker.body) ||
      (from.docstring == nullptr) != (to.docstring == nullptr) ||
      to.definition->end_line == to.definition->header_line + 1) {
    return;
  }
  const auto signature = [&](const FunctionInfo& function) {
    return Span{function.definition->name_span.end, def_line(index, function).whole.end};
  };
  edits.push_back({signature(to), std::string(signature(from).of(index.source()))});
  if (from.docstring == nullptr) return;
  edits.push_back({to.docstring->span, std::string(from.docstring->span.of(index.source()))});
}

Edit split_function(const SourceIndex& index, const FunctionInfo& function, const Wrapper& wrapper,
                    std::string_view new_name) {
  const std::string_view source = index.source();
  const Span line = def_line(index, function).whole;
  const Span name = function.definition->name_span;
  std::string text = wrapper.text;
  for (std::size_t i = 0; i < blank_lines_between(function); ++i) {
    text += newline_near(source, def_line(index, function).code.end);
  }
  text += concat(Span{line.begin, name.begin}.of(source), new_name,
                 Span{name.end, line.end}.of(source));
  return trimmed(source, {line, text});
}

Edit replace_wrapper(const SourceIndex& index, const Split& split, const Wrapper& wrapper) {
  const Span old = generated_lines(index, split);
  std::vector<Span> regions{old};
  if (split.marker)
    regions = {{old.begin, split.marker->span.begin}, {split.marker->span.end, old.end}};
  Draft draft(index, wrapper.text);
  draft.inherit(index, regions, generated_comments(index, split));
  std::string text = draft.text();
  if (split.marker) {
    text.insert(text.find(wrapper.marker) + wrapper.marker.size(),
                split.marker->addition.of(index.source()));
  }
  return trimmed(index.source(), {old, text});
}

Edit replace_marker(const Split& split, const Wrapper& wrapper) {
  const Marker marker = split.marker.value_or(Marker());
  return {{marker.span.begin, marker.addition.begin}, wrapper.marker};
}

void unsplit(const SourceIndex& index, const Split& split, std::vector<Edit>& edits) {
  const std::string_view source = index.source();
  const Definition& wrapper = *split.wrapper->definition;
  const Definition& original = *split.original->definition;
  Span removed = generated_lines(index, split);
  for (std::size_t i = 0; i < blank_lines_between(*split.wrapper); ++i) {
    if (is_blank_line(source, removed.end)) removed.end = next_line(source, removed.end);
  }
  const bool adjacent =
      index.line_at(original.span.begin) == wrapper.end_line + split.trailer.size();
  if (!adjacent) {  // The two were moved apart, so the decorators must go to the original.
    const Span decorators{wrapper.span.begin, removed.begin};
    edits.push_back(
        {{original.span.begin, original.span.begin}, std::string(decorators.of(source))});
    removed.begin = wrapper.span.begin;
  }
  edits.push_back({removed, ""});
  edits.push_back({original.name_span, std::string(wrapper.name)});
}

void check_unreferenced(const SourceIndex& index, const Split& split, Span scope,
                        const std::vector<Span>& ignored) {
  const Definition& original = *split.original->definition;
  const std::string_view masked = index.masked().substr(0, scope.end);
  const std::string_view name = original.name_span.of(masked);
  for (std::size_t at = masked.find(name, scope.begin); at != std::string_view::npos;
       at = masked.find(name, at + 1)) {
    const Span word{at, at + name.size()};
    const bool whole = (at == 0 || !is_word_byte(masked[at - 1])) &&
                       (word.end == masked.size() || !is_word_byte(masked[word.end]));
    if (whole && word != original.name_span && !split.wrapper->definition->span.contains(word) &&
        std::ranges::none_of(ignored, [&](Span span) { return span.contains(word); })) {
      throw Refusal(codes::kStillReferenced, at,
                    concat('`', original.name, "` is used here, and would get its old name back"));
    }
  }
}

}  // namespace epweave
