#pragma once

#include <optional>
#include <string>
#include <vector>

#include "rewrite/wrapper.h"
#include "text/edit.h"

namespace epweave {

// A function that has been split: the wrapper under the public name, and the renamed original.
struct Split {
  const FunctionInfo* wrapper = nullptr;
  const FunctionInfo* original = nullptr;
  std::optional<Marker> marker;
  std::span<const LogicalLine> trailer = {};  // Generated lines that follow the wrapper.
};

// Throws Refusal if the wrapper is of a newer format, or the original is missing or out of place.
void check_split(const SourceIndex& index, const Split& split);
// Throws Refusal if the original has a decorator, which the EP branch would bypass.
void check_undecorated(const Split& split);

enum class Freshness : std::uint8_t {
  kCurrent,
  kOldMarker,  // Both copies were changed alike, or merged. Only the fingerprints are out of date.
  kStale,
  kEdited
};

// `fresh` is null when no wrapper can or should be generated now.
Freshness freshness(const SourceIndex& index, const Split& split, const Wrapper* fresh);

// Gives the original the wrapper's signature and docstring, if nothing else has changed in the
// wrapper, and those have not in the original.
void carry_head(const SourceIndex& index, const Split& split, std::vector<Edit>& edits);

// Puts the wrapper between the function's decorators and its `def`, and renames the function. Only
// lines are added, unless the body stands on the `def` line.
Edit split_function(const SourceIndex& index, const FunctionInfo& function, const Wrapper& wrapper,
                    std::string_view new_name);
// Keeps the comments for tools that the user added.
Edit replace_wrapper(const SourceIndex& index, const Split& split, const Wrapper& wrapper);
Edit replace_marker(const Split& split, const Wrapper& wrapper);
// The exact inverse of split_function.
void unsplit(const SourceIndex& index, const Split& split, std::vector<Edit>& edits);

// Throws Refusal if code in `scope`, other than wrappers and `ignored`, needs the original's name.
void check_unreferenced(const SourceIndex& index, const Split& split, Span scope,
                        const std::vector<Span>& ignored);

}  // namespace epweave
