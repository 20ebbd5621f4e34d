#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/lines.h"

namespace epweave {

// The names are stored in rewritten source, rules and plans.
enum class RegionKind : std::uint8_t {
  kRouted,
  kSorted,
  kDense,
  kLoop,
  kInline,
  kRegion,
  kGeneric,
  kGather
};

std::string_view name_of(RegionKind kind);
std::optional<RegionKind> region_kind_named(std::string_view name);

struct RegionSummary {
  std::string method;
  RegionKind kind = RegionKind::kRouted;
  std::string experts;  // The attribute; empty when the block is itself the container.
  std::string rule;
  Location location;
  bool stepwise = false;
  std::string reason = {};  // Why it is gathered.

  [[nodiscard]] std::string_view way() const {
    if (kind == RegionKind::kGather) return "gathered";
    return stepwise ? "stepwise" : "batched";
  }
};

// A block as it stands in the file that was read, before any edit.
enum class BlockState : std::uint8_t {
  kNew,       // Can be split, and has not been.
  kCurrent,   // Split, and its wrappers equal fresh ones.
  kStale,     // Split, but the original has changed since.
  kEdited,    // Split, and generated code was changed by hand.
  kObsolete,  // Split, but no longer a block to split.
  kRefused,   // Looks like MoE, but is not proved safe.
  kSkipped,   // Opted out, or not selected.
};

std::string_view name_of(BlockState state);

// One module that settings, records or a plan asked for, and what its class was given.
struct Patch {
  std::string module;  // "*" for all modules of the class.
  std::string class_name;
  RegionKind kind = RegionKind::kRouted;
  std::string source_form;  // "method" or "bound-function".
  // True once the class has the toggle: the module needs only to be bound at run time.
  bool skip_source_lowering = true;
};

struct BlockSummary {
  std::string class_name;  // Dotted when the class is nested: "Outer.Inner".
  Location location;
  BlockState state = BlockState::kNew;
  std::vector<RegionSummary> regions;
  std::vector<Patch> patches = {};
};

}  // namespace epweave
