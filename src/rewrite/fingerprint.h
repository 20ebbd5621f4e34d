#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "syntax/source_index.h"

namespace epweave {

// A function in normal form. The parts are apart so that a fixer which respells the annotations of
// both copies, and a later edit of the original's body, do not add up to a hand edit.
struct FunctionForm {
  std::string head;  // Signature and docstring, without the name or decorators.
  std::string body;

  bool operator==(const FunctionForm&) const = default;
};

FunctionForm form_of(const SourceIndex& index, const FunctionInfo& function);

// Six hexadecimal digits of FNV-1a.
std::string fingerprint(std::string_view normal_form);

struct Marker {
  Span span;
  std::string_view original;  // The name of the method that the wrapper was made from.
  int version = 0;            // 0, with empty fingerprints, if the rest of the comment is damaged.
  std::string_view head;
  std::string_view body;
};

std::string marker_text(std::string_view original, const FunctionForm& form);
std::optional<Marker> find_marker(const SourceIndex& index, const Definition& function);

}  // namespace epweave
