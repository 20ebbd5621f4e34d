#include "match/proof/method_regions.h"

#include <algorithm>
#include <map>
#include <set>

#include "contract/error.h"
#include "match/proof/agreement.h"
#include "match/proof/expert_code.h"
#include "match/proof/fission.h"
#include "match/proof/own_parallelism.h"
#include "syntax/nodes.h"
#include "text/strings.h"

namespace epweave {
namespace {

using Site = decltype(Region::site);

bool is_stacked_call(const CandidateUse& use) {
  return use.candidate->set.stacked && !use.candidate->set.numbered && use.call != nullptr;
}

// A lambda that is handed to checkpoint() is called once, from there.
const Node& place_of(const Node* call) {
  for (const Node* outer = call; !outer->is("block"); outer = outer->parent) {
    if (outer->is("lambda") && checkpoint_of(*outer) != nullptr && &outer->get("body") == call)
      return *outer;
  }
  return *call;
}

class RegionFinder {
 public:
  RegionFinder(const MethodUses& uses, const ClassContext& context)
      : uses_(uses), flow_(*uses.flow), context_(context) {
    contract_.name = flow_.function().name;
    contract_.offset = flow_.function().node->span.begin;
    contract_.in_rounds = uses.needs_stand_ins;
  }

  MethodContract run(bool stacks_inline) {
    std::vector<const CandidateUse*> listed;
    std::vector<const CandidateUse*> stacks;
    for (const CandidateUse& use : *uses_.own) {
      if (is_stacked_call(use)) {
        add_stacked(use);
      } else if (stacks_inline && use.candidate->set.stack) {
        stacks.push_back(&use);
      } else if (!use.candidate->set.stacked || use.call != nullptr) {
        listed.push_back(&use);
      }
    }
    if (!stacks.empty()) add_inline(stacks);
    const MethodCalls found = expert_calls_among(listed, flow_, context_);
    for (const CandidateUse* read : found.reads) add_read(*read);
    for (const HelperUse& helper : uses_.helpers) add_helper(helper);
    add_calls(found);
    std::ranges::stable_sort(contract_.regions, {},
                             [&](const Region& region) { return ends_.at(region.offset); });
    for (const auto& [end, set] : joined_) {
      if (std::ranges::find(contract_.joined_sets, set) == contract_.joined_sets.end())
        contract_.joined_sets.push_back(set);
    }
    contract_.own_exchanges = own_exchanges(*uses_.own, flow_, context_);
    return std::move(contract_);
  }

 private:
  // One region for each set among `uses`. The first has the site.
  void add(const Node& node, const std::vector<const CandidateUse*>& uses, Site site, bool stepwise,
           std::optional<RegionKind> kind = {}) {
    std::set<const Candidate*> seen;
    ends_.emplace(node.span.begin, node.span.end);
    for (const CandidateUse* use : uses) {
      const Candidate& candidate = *use->candidate;
      if (!seen.insert(&candidate).second) continue;
      contract_.regions.push_back(
          {kind.value_or(candidate.set.stacked ? *candidate.kind : RegionKind::kLoop),
           candidate.set.name, candidate.rule, node.span.begin, std::exchange(site, SameSite{}),
           stepwise});
    }
  }

  void go_stepwise(const Refusal& reason) {
    contract_.in_rounds = true;
    if (!contract_.obstacle) contract_.obstacle = {reason.code(), reason.offset(), reason.what()};
  }

  // Notes an exchange that some rank could miss. False if ranks could differ in how many they make.
  bool note_exchange(const Node& node, std::size_t end, const Candidate& candidate,
                     bool may_be_empty) {
    try {
      if (!ranks_reach_together(node, flow_, context_) || may_be_empty)
        joined_.emplace(end, candidate.set.name);
      return true;
    } catch (const Refusal& reason) {
      go_stepwise(reason);
      return false;
    }
  }

  void add_stacked(const CandidateUse& use) {
    const Node& call = *use.call;
    if (!call.get("arguments").is("argument_list"))
      throw Refusal(codes::kCallShape, call.span.begin, "the experts are given a generator");
    obstacles_.push_back(&call);
    const bool even = note_exchange(place_of(&call), call.span.end, *use.candidate, false);
    add(call, {&use}, StackedCall{call.get("function").span, call.get("arguments").span}, !even);
  }

  void add_inline(const std::vector<const CandidateUse*>& stacks) {
    const Node& first = *stacks.front()->value;
    obstacles_.push_back(&first);
    const bool even =
        note_exchange(first, stacks.back()->value->span.end, *stacks.front()->candidate, false);
    contract_.in_rounds |= !joined_.empty();
    add(first, stacks, *inline_code(*uses_.own, flow_, context_), !even, RegionKind::kInline);
  }

  void report_read(const Node& place, const CandidateUse& read) {
    go_stepwise({codes::kExpertsRead, read.shown().span.begin,
                 concat(quoted(read.shown()), " uses experts that may live on another rank")});
    obstacles_.push_back(&place);
    if (reported_.insert(read.candidate).second) add(place, {&read}, Unsplit{}, true);
  }

  // A read on an optional path costs nothing until that path is taken.
  void add_read(const CandidateUse& read) {
    contract_.in_rounds = true;
    if (!is_alternative_to_calls(read, *uses_.own)) report_read(*read.value, read);
  }

  void add_helper(const HelperUse& helper) {
    const Node& mention = *helper.mention;
    if (!helper.exchanges) {
      contract_.in_rounds = true;
      if (!is_alternative_to_calls({&mention}, *uses_.own)) report_read(mention, *helper.use);
      return;
    }
    obstacles_.push_back(&mention);
    // A method that is only passed on, as to checkpoint(), is called once from there.
    if (!note_exchange(mention, mention.parent->span.end, *helper.use->candidate, false) &&
        !ends_.contains(mention.span.begin) && !helper.use->candidate->set.stack) {
      add(mention, {helper.use}, Unsplit{}, true);
    }
  }

  // As in `if self.num_experts == 1: return self.experts[0](x)`, which is one exchange anyway.
  [[nodiscard]] bool is_lone_call(const Node& call) const {
    const Node& body = flow_.function().body();
    for (const Node* outer = &call; outer != &body; outer = outer->parent) {
      if (is_loop(*outer) || is_comprehension(*outer) || opens_scope(*outer)) return false;
    }
    return is_conditional_within(call, body);
  }

  void add_calls(const MethodCalls& calls) {
    std::set<const ExpertCall*> done;
    for (const ExpertCall& call : calls.calls) {
      if (done.contains(&call)) continue;
      try {
        Fission fission = split_at(call, calls, obstacles_, flow_, context_);
        const bool even = note_exchange(*fission.whole, fission.whole->span.end,
                                        *call.uses.front()->candidate, true);
        if (!even) throw Refusal(contract_.obstacle->code, contract_.obstacle->offset, "");
        contract_.in_rounds |= fission.needs_rounds;
        Site site = std::visit([](auto& split) { return Site(std::move(split)); }, fission.site);
        for (const ExpertCall* each : fission.calls) {
          done.insert(each);
          add(*each->node, each->uses, std::exchange(site, SameSite{}), false);
        }
      } catch (const Refusal& reason) {
        const bool is_lone = calls.calls.size() > 1 && is_lone_call(*call.node);
        contract_.in_rounds = true;
        if (!is_lone) go_stepwise(reason);
        const bool is_own_call =
            !call.spelling.code && !call.spelling.number && checkpoint_of(call.member()) == nullptr;
        add(*call.node, call.uses, is_own_call ? Unsplit{} : Unsplit{call.spelling}, !is_lone);
      }
    }
  }

  const MethodUses& uses_;
  const Flow& flow_;
  const ClassContext& context_;
  MethodContract contract_;
  std::set<const Candidate*> reported_;
  std::vector<const Node*> obstacles_;              // Exchanges that no split loop may hold.
  std::multimap<std::size_t, std::string> joined_;  // By where the exchange ends.
  std::map<std::size_t, std::size_t> ends_;         // Of regions, by their offset.
};

}  // namespace

MethodContract regions_of(const MethodUses& uses, const ClassContext& context, bool stacks_inline) {
  return RegionFinder(uses, context).run(stacks_inline);
}

std::optional<ExpertCode> inline_code(const std::vector<CandidateUse>& uses, const Flow& flow,
                                      const ClassContext& context) {
  std::vector<const Node*> stacks;
  for (const CandidateUse& use : uses) {
    if (use.candidate->set.stack) stacks.push_back(use.value);
  }
  if (stacks.empty()) return ExpertCode{};
  const auto extent = extent_around(stacks, flow, context, /*may_end_in_variable=*/true);
  if (!extent) return std::nullopt;
  const auto holds_other = [&](const Node* part) {
    return std::ranges::any_of(uses, [&](const CandidateUse& use) {
      return !use.candidate->set.stack && part->contains(*use.value);
    });
  };
  // A gate's output has a column for every expert, and a rank only some of their weights.
  const auto& is_gate = std::ranges::find_if(uses, [](auto& use) {
                          return use.candidate->set.stack;
                        })->candidate->set.is_gate;
  const auto holds_gate = [&](const Node* part) {
    return find_node(*part, [&](const Node& node) {
             const std::string_view own = own_attribute(node, flow.function().receiver);
             return !own.empty() && call_of(node) != nullptr && is_gate(own);
           }) != nullptr;
  };
  const auto parts = extent->parts();
  if (std::ranges::any_of(parts, holds_other) || std::ranges::any_of(parts, holds_gate))
    return std::nullopt;
  return code_of_stacks(*extent, flow, context);
}

bool is_alternative_to_calls(const ExpertUse& use, const std::vector<CandidateUse>& uses) {
  const Node& block = *statement_of(*use.value).parent;
  for (const Node* arm = &block; !opens_scope(*arm->parent); arm = arm->parent) {
    if (!arm->is("block") || !arm->parent->is({"if_statement", "elif_clause", "else_clause"}))
      continue;
    const auto calls_in = [&](const Node& node) {
      return std::ranges::any_of(uses, [&](const CandidateUse& other) {
        return other.call != nullptr && node.contains(*other.call);
      });
    };
    if (calls_in(*arm)) return false;
    const Node* function = arm;
    while (!opens_scope(*function)) function = function->parent;
    return calls_in(*function);
  }
  return false;
}

}  // namespace epweave
