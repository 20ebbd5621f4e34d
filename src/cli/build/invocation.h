#pragma once

#include <cstdint>

#include "engine/rewriter.h"

namespace epweave {

enum class Action : std::uint8_t { kRewrite, kRevert, kExplain };

// What one run does with each source file.
struct Invocation {
  Action action = Action::kRewrite;
  bool diff = false;
  bool check = false;
  std::string records_path;
  std::string plan_path;
  std::string plan_digest;
  std::string report_path;
  std::string out;  // The folder for a copy. Empty to write in place.
  RewriteOptions options;

  [[nodiscard]] bool previews() const { return diff || check; }
  [[nodiscard]] bool writes() const { return action != Action::kExplain && !previews(); }
};

}  // namespace epweave
