#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "rewrite/tool_comments.h"
#include "syntax/source_index.h"

namespace epweave {

struct PartForm {
  std::string code;
  Comments comments;

  // Whether the two differ in nothing but comments for tools.
  [[nodiscard]] bool matches(const PartForm& other) const;
  // Six hexadecimal digits of FNV-1a, as if these were its comments for tools.
  [[nodiscard]] std::string fingerprint(const Pieces& for_tools) const;
  [[nodiscard]] std::string fingerprint() const { return fingerprint(comments.for_tools); }
};

// A function in normal form. The parts are apart so that a fixer which respells the annotations of
// both copies, and a later edit of the original's body, do not add up to a hand edit.
struct FunctionForm {
  PartForm head;  // Signature and docstring, without the name or decorators.
  PartForm body;
};

FunctionForm form_of(const SourceIndex& index, const FunctionInfo& function);

struct Marker {
  Span span;
  Span addition;              // What follows the fingerprints, such as a `# noqa`, is the user's.
  std::string_view original;  // The name of the method that the wrapper was made from.
  int version = 0;            // 0, with empty fingerprints, if the rest of the comment is damaged.
  std::string_view head;
  std::string_view body;
};

std::string marker_text(std::string_view original, const FunctionForm& form);
std::optional<Marker> find_marker(const SourceIndex& index, const Definition& function);

}  // namespace epweave
