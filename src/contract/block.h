#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "contract/boundary.h"
#include "contract/finding.h"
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

// Code of the block's own that computes with experts' layers or weights. It becomes a function,
// which runs where they are.
struct ExpertCode {
  struct Input {
    std::string name;
    std::vector<Span> uses;  // One expression, at each place where the code has it.
  };

  std::vector<Span> statements;  // Whole statements, before the result.
  Span result;                   // An expression, unless the result is a variable.
  std::string variable;
  std::vector<Input> inputs;
};

// What is sent to an expert's owner.
struct MemberCall {
  Span call;
  Span callee;
  std::vector<Span> arguments;
  std::optional<Span> number;      // For a module that is called with an expert's number.
  std::optional<ExpertCode> code;  // In place of the callee and the arguments.
};

// One way through an iteration of a split loop.
struct Arm {
  std::optional<MemberCall> call;
  Span start;                     // The statement at which the second half starts.
  bool is_implied = false;        // The missing `else` of the `if` at `start`.
  std::vector<Span> second_half;  // Whole statements. If there is a call, the first one holds it.
  std::vector<KeptValue> keep;
};

// A context manager that sets how the code in its `with` computes, as autocast does.
struct Mode {
  Span manager;
  Span body;
};

struct SplitLoop {
  Span loop;
  std::vector<Arm> arms;
  // Values whose aliasing the source does not show, to be checked at run time.
  std::vector<std::string> guarded_reads;
  std::vector<std::string> guarded_writes;
  std::vector<Mode> modes;  // Those that the call runs under, outermost first.
};

struct SplitComprehension {
  MemberCall call;
  std::vector<KeptValue> keep;
  Span element;
  Span clauses;
};

// A declared boundary, or a gathered block: the runtime takes over the whole call.
struct WholeMethod {};

// Code that stays as it is. Each use of an expert that it makes is an exchange.
struct Unsplit {
  std::optional<MemberCall> call;  // Where more than one member's own call is to be sent.
};

// A further set of experts that an earlier region's site computes with.
struct SameSite {};

struct Region {
  RegionKind kind = RegionKind::kRouted;
  std::string experts;
  std::string rule;
  std::size_t offset = 0;
  std::variant<StackedCall, SplitLoop, SplitComprehension, WholeMethod, ExpertCode, Unsplit,
               SameSite>
      site;
  bool stepwise = false;
};

// Why a method runs stepwise, or a block gathered.
struct Obstacle {
  Code code;
  std::size_t offset = 0;
  std::string cause;
};

struct MethodContract {
  std::string name;
  std::size_t offset = 0;  // Of its `def`.
  std::vector<Region> regions;
  // Expert sets whose exchange this method must enter on every path, in the order it does so.
  std::vector<std::string> joined_sets;
  // The first statement of each branch that does EP of the block's own, which must stay dormant.
  std::vector<Span> own_exchanges;
  // Whether ranks may make different numbers of exchanges in it, and so join rounds until all are
  // done. It then has no `joined_sets`.
  bool in_rounds = false;
  std::optional<Obstacle> obstacle;
};

struct BlockContract {
  std::vector<MethodContract> methods;  // Empty when the class is no MoE block.
  std::vector<BoundModule> declared;
  int format = 1;  // The oldest format of source that can say all this.
  std::optional<Obstacle> gathers = {};
};

// What a rewritten block says of itself. It holds until something newer is said, so that a block
// stays current without the rule, settings or records that it was first rewritten from.
struct StandingFacts {
  std::vector<RegionSummary> regions;
  std::vector<BoundModule> declared;
};

}  // namespace epweave
