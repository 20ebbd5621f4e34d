#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "contract/region.h"

namespace epweave {

inline constexpr std::string_view kPlanKind = "epweave-plan";
inline constexpr std::int64_t kPlanFormat = 1;
inline constexpr std::int64_t kMostRanks = 1'048'576;
inline constexpr std::int64_t kMostExperts = 1'048'576;

// The world is laid out as (pp, dp, cp, tp), tp fastest. An expert group is `ep` neighbouring
// ranks inside one pipeline stage.
struct ParallelDims {
  std::int64_t dp = 1;
  std::int64_t tp = 1;
  std::int64_t cp = 1;
  std::int64_t pp = 1;
  std::int64_t ep = 1;
  bool sequence_parallel = false;
  bool loss_parallel = false;

  [[nodiscard]] std::int64_t stage_size() const { return dp * cp * tp; }
  [[nodiscard]] std::int64_t world_size() const { return pp * stage_size(); }
};

// By rank within the expert group, each ascending.
using ExpertsByRank = std::vector<std::vector<std::int64_t>>;

struct PlannedBoundary {
  std::string fqn;
  std::string class_name;
  // The classes whose source is split: the block's own, or those that it inherits from.
  std::vector<std::string> source_classes;
  RegionKind form = RegionKind::kRouted;
  std::vector<std::string> experts;
  ExpertsByRank experts_by_rank;
  // "in_src", "in_dst", "out_src" and "out_dst", each from a mesh axis to "R", "S(1)" or "P(sum)".
  std::map<std::string, std::map<std::string, std::string>> placements;
  bool skip_source_lowering = true;
};

struct Plan {
  std::int64_t experts = 0;
  std::int64_t top_k = 0;        // Zero if the config does not say.
  std::int64_t hidden_size = 0;  // Likewise.
  ParallelDims dims;
  std::vector<PlannedBoundary> boundaries;
  std::int64_t expert_parameters = 0;
  std::int64_t total_parameters = 0;
  bool exact = true;  // Whether the two counts are.
};

// Throws Error.
Plan parse_plan(std::string_view text);

}  // namespace epweave
