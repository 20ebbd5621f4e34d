#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "contract/finding.h"
#include "contract/region.h"
#include "contract/request.h"
#include "contract/rule_file.h"
#include "text/edit.h"

namespace epweave {

class RuleSet;

struct RewriteOptions {
  bool force = false;   // Replace or remove generated code even if it was edited by hand.
  bool strict = false;  // A refusal is an error, not a warning.
  // Nothing will be written, so code that no edit touches need not be parsed a second time.
  bool preview = false;
  // When set, only these classes are split, and a refusal of one of them is an error.
  std::optional<std::set<std::string>> only_classes = {};
  // With records, only recorded blocks are split. Either one resolves `match` patterns.
  std::shared_ptr<const Records> records = {};
  std::shared_ptr<const std::vector<Instance>> plan = {};
};

// What became of one file. Any error among the findings leaves `edits` empty.
struct SourceOutcome {
  std::vector<Edit> edits;  // Sorted, disjoint, and checked by parsing and undoing the result.
  std::string text;         // The new bytes; meaningful only when there are edits.
  std::vector<Finding> findings;
  std::vector<BlockSummary> blocks;
  std::vector<RequestedModule> matched;  // What was asked for and is in this file.

  [[nodiscard]] bool failed() const;
  // For a text that stood in for the file: gives every place in it as a place in the file.
  void relocate(const std::function<Location(Location)>& in_file);
};

using Transform = std::function<SourceOutcome(std::string_view source)>;

// Bytes in, edits out, with no I/O. One instance may serve many threads.
class Rewriter {
 public:
  // `rules` are region rules, tried before the built-in ones. Throws Error for a bad one.
  explicit Rewriter(const std::vector<RuleFile>& rules = {});

  // `path` is the file's real path, which records go by.
  [[nodiscard]] SourceOutcome rewrite(std::string_view source, const RewriteOptions& options,
                                      std::string_view path = {},
                                      std::span<const Declaration> declarations = {}) const;
  [[nodiscard]] SourceOutcome revert(std::string_view source, const RewriteOptions& options) const;

 private:
  std::shared_ptr<const RuleSet> rules_;
};

}  // namespace epweave
