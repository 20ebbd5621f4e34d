#pragma once

#include <string>
#include <variant>
#include <vector>

#include "contract/boundary.h"
#include "contract/region.h"
#include "text/span.h"

// What has been proved about a block: all that is needed to write its EP branches.
namespace epweave {

// `self.experts(...)` over stacked weights.
struct StackedCall {
  Span callee;
  Span arguments;  // With the parentheses.
};

// A variable that the second half of a split loop needs from the first.
struct KeptValue {
  std::string name;
  bool snapshot = false;      // A later iteration may change it in place.
  std::vector<Span> renamed;  // Its uses, if rebinding the name would disturb other code.
};

// One member of a ModuleList or ModuleDict, called on one tensor.
struct MemberCall {
  Span call;
  Span expert;
  Span rows;
  std::vector<KeptValue> keep;
};

struct SplitLoop {
  MemberCall call;
  Span loop;
  std::vector<Span> second_half;  // Whole statements; the first one holds the call.
  // Values whose aliasing the source does not show, to be checked at run time.
  std::vector<std::string> guarded_reads;
  std::vector<std::string> guarded_writes;
};

struct SplitComprehension {
  MemberCall call;
  Span element;
  Span clauses;
};

// A declared boundary: the runtime takes over the whole call.
struct WholeMethod {};

struct Region {
  RegionKind kind = RegionKind::kRouted;
  std::string experts;
  std::string rule;
  std::size_t offset = 0;
  std::variant<StackedCall, SplitLoop, SplitComprehension, WholeMethod> site;
};

struct MethodContract {
  std::string name;
  std::size_t offset = 0;  // Of its `def`.
  std::vector<Region> regions;
  // Expert sets whose exchange this method must enter on every path, in the order it does so.
  std::vector<std::string> joined_sets;
  // The first statement of each branch that does EP of the block's own, which must stay dormant.
  std::vector<Span> own_exchanges;
};

struct BlockContract {
  std::vector<MethodContract> methods;  // Empty when the class is no MoE block.
  std::vector<BoundModule> declared;
};

// What a rewritten block says of itself. It holds until something newer is said, so that a block
// stays current without the rule, settings or records that it was first rewritten from.
struct StandingFacts {
  std::vector<RegionSummary> regions;
  std::vector<BoundModule> declared;
};

}  // namespace epweave
