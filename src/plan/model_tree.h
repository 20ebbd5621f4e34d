#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "contract/finding.h"
#include "contract/region.h"
#include "text/strings.h"

namespace epweave {

struct Weight {
  std::string name;
  std::vector<std::int64_t> shape;
  std::int64_t element_bytes = 0;  // Zero where no checkpoint or record says.
  bool is_tied = false;            // It is another name for an earlier weight.
};

// What decides a block's traffic. Each is zero if it is not known.
struct Routing {
  std::int64_t top_k = 0;
  std::int64_t row_width = 0;
  std::int64_t groups = 0;
  std::int64_t chosen_groups = 0;
  bool is_clamped = false;
};

// What decides memory besides the weights' shapes. Each is zero if it is not known.
struct Dimensions {
  std::int64_t heads = 0;
  std::int64_t key_value_heads = 0;
  std::int64_t cached_width = 0;  // Of one token in one layer of the KV cache.
  std::int64_t vocabulary = 0;
};

struct TreeBlock {
  std::string fqn;
  std::string class_name;
  std::vector<std::string> source_classes;
  RegionKind form = RegionKind::kRouted;
  std::vector<std::string> experts;
  // Numbers that the experts' module or the config gives for how many there are.
  std::vector<std::int64_t> counts;
  Routing routing;
};

// A finding and the file that it is about.
struct Message {
  std::string path;
  Finding finding;
};

// Part of the tree that holds no block, but whose weights are not known.
struct Gap {
  std::string name;
  Message why;
};

// A model's weights and blocks by their dotted names, in the order of `named_modules`.
struct ModelTree {
  std::vector<Weight> weights;
  std::vector<TreeBlock> blocks;
  std::vector<Gap> gaps;
  std::int64_t hidden_size = 0;
  Dimensions dimensions;
  bool has_only_eager_attention = false;
};

inline bool is_declared(RegionKind form) {
  return form == RegionKind::kRegion || form == RegionKind::kGeneric;
}

// Is told each module's dotted name and class.
using ModuleObserver = std::function<void(const std::string&, std::string_view)>;

// Whether `name` is `module` or lies in it. The root's name is empty.
inline bool is_within(std::string_view name, std::string_view module) {
  return module.empty() ||
         (name.starts_with(module) && (name.size() == module.size() || name[module.size()] == '.'));
}

inline std::string dotted(const std::string& module, std::string_view member) {
  return concat(module, module.empty() || member.empty() ? "" : ".", member);
}

}  // namespace epweave
