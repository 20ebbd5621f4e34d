#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "contract/region.h"

// What users, records and plans say about boundaries that rules cannot find.
namespace epweave {

inline constexpr std::array<std::string_view, 4> kPlacementKeys = {"in_src", "in_dst", "out_src",
                                                                   "out_dst"};

struct BoundaryContract {
  std::string compute_fn;  // "module:function", or empty.
  // In the order of kPlacementKeys. Each is empty, or like "ep=S(0) tp=R", sorted by mesh axis.
  std::array<std::string, 4> placements;

  [[nodiscard]] bool empty() const { return *this == BoundaryContract{}; }
  [[nodiscard]] RegionKind form() const {
    return compute_fn.empty() ? RegionKind::kGeneric : RegionKind::kRegion;
  }
  bool operator==(const BoundaryContract&) const = default;
};

// One [[tool.epweave.boundary]] entry. It has either a class name or a pattern.
struct Declaration {
  std::string class_name;
  std::string pattern;
  std::string experts;
  BoundaryContract contract;
  Location location;

  [[nodiscard]] bool picks(std::string_view module, std::string_view its_class) const;
  [[nodiscard]] std::string label() const;  // class = "Block"
};

// A module of a real model, as a plan lists it.
struct Instance {
  std::string name;
  std::string class_name;
};

struct ParameterRecord {
  std::string name;
  std::vector<std::uint64_t> shape;
  std::string dtype;
};

struct ForwardRecord {
  std::string function;  // "Block.forward", or "patched_forward" if it is bound to the instance.
  std::string source_file;
  bool on_instance = false;
};

// One block of a model that `python -m epweave record` built. Paths are absolute and real.
struct BlockRecord {
  std::string name;
  std::string class_name;
  std::string source_file;
  std::optional<ForwardRecord> forward;
  std::vector<std::string> experts;
  std::uint64_t expert_count = 0;
  std::string compute_fn;
  std::vector<ParameterRecord> parameters;  // Named from the block.
};

struct Records {
  std::vector<BlockRecord> blocks;
  std::vector<ParameterRecord> parameters;  // Of the whole model.
};

// A contract, and the modules that it holds for: one dotted name, or "*" for all of the class.
struct BoundModule {
  std::string module;
  BoundaryContract contract;

  bool operator==(const BoundModule&) const = default;
};

bool is_dotted_name(std::string_view text);
bool is_compute_fn(std::string_view text);

}  // namespace epweave
