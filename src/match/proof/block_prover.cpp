#include "match/proof/block_prover.h"

#include <algorithm>
#include <set>

#include "contract/error.h"
#include "match/proof/agreement.h"
#include "match/proof/method_regions.h"
#include "match/proof/method_shape.h"
#include "match/proof/methods.h"
#include "match/proof/own_parallelism.h"
#include "syntax/nodes.h"
#include "text/strings.h"

namespace epweave {
namespace {

// Whether only format 2 can name the set.
bool is_newly_held(const ExpertSet& set) {
  return set.tensors || set.numbered || set.name.find_first_of(".*") != std::string::npos;
}

const Node& loop_or_statement(const Node& node) {
  const Node* loop = enclosing_loop(node);
  return loop != nullptr ? *loop : statement_of(node);
}

// As in `self.experts.run(x)`, which is no method of a container or of every module.
bool calls_own_method(const CandidateUse& use, const Vocabulary& known) {
  const Node* call = use.value->field == "object" ? call_of(*use.value->parent) : nullptr;
  if (call == nullptr || use.is_member || arguments_of(*call).empty()) return false;
  const std::string_view name = called_name(*call);
  return !known.is_pure(name) && !known.mutators.has(name) && !known.walkers.has(name) &&
         !name.ends_with('_');
}

class BlockProver {
 public:
  BlockProver(const ClassInfo& info, const std::vector<Candidate>& candidates,
              const ClassContext& context)
      : candidates_(candidates),
        context_(context),
        offset_(info.definition->name_span.begin),
        methods_(info, candidates, context) {}

  BlockContract run() {
    drop_needless_fallbacks();
    for (const MethodFacts& method : methods_) {
      if ((!method.inherited && method.calls()) || method.is_forward()) reach(method);
    }
    check_refused_layouts();
    drop_idle_candidates();
    if (used_.empty()) return {};
    try {
      return dispatched();
    } catch (const Refusal& reason) {
      if (reason.code() == codes::kLimit || reason.code() == codes::kOwnParallelism) throw;
      return gathered({reason.code(), reason.offset(), reason.what()});
    }
  }

 private:
  // Throws Refusal if the tokens cannot go to the experts.
  BlockContract dispatched() {
    check_kinds();
    check_reads_of_modules();
    stacks_inline_ = computes_with_whole_stacks();
    check_reads_of_members();
    BlockContract block;
    for (const MethodFacts& method : methods_) {
      if (method.inherited || !reachable_.contains(&method)) continue;
      MethodContract contract = regions_of(uses_of(method), context_, stacks_inline_);
      if (!is_entry(method)) {  // It runs within its callers' rounds.
        contract.regions.clear();
        contract.obstacle.reset();
        contract.in_rounds = false;
      }
      if (contract.regions.empty() && contract.joined_sets.empty() && !contract.in_rounds &&
          contract.own_exchanges.empty()) {
        continue;
      }
      check_wrappable(*method.function, block);
      check_copyable(*method.function, *method.flow);
      block.methods.push_back(std::move(contract));
    }
    if (std::ranges::all_of(block.methods, [](auto& method) { return method.regions.empty(); }))
      return {};
    settle_format(block);
    return block;
  }

  // Gives a wrapper to each way into the code that uses experts. What those call needs none.
  [[nodiscard]] BlockContract gathered(Obstacle reason) const {
    const auto uses_experts = [](const MethodFacts* method) { return !method->uses.empty(); };
    const bool none_does = std::ranges::none_of(reachable_, uses_experts);
    BlockContract block{.methods = {}, .declared = {}, .format = 3, .gathers = std::move(reason)};
    std::set<const MethodFacts*> covered;
    const auto wrap = [&](const MethodFacts& method) {
      const auto& inner = methods_.callees(method);
      if (method.inherited || !reachable_.contains(&method) ||
          !(none_does ? method.is_forward() : std::ranges::any_of(inner, uses_experts))) {
        return;
      }
      check_wrappable(*method.function, block);
      covered.insert(inner.begin(), inner.end());
      MethodContract& contract = block.methods.emplace_back();
      contract.name = method.function->name;
      contract.offset = method.function->node->span.begin;
      for (const Candidate* set : used_) {
        contract.regions.push_back(
            {RegionKind::kGather, set->set.name, set->rule, block.gathers->offset, WholeMethod{}});
      }
    };
    for (const MethodFacts& method : methods_) {
      if (method.is_forward()) wrap(method);
    }
    for (const MethodFacts& method : methods_) {
      if (!covered.contains(&method) && !has_own_caller(method)) wrap(method);
    }
    for (const MethodFacts& method : methods_) {
      if (!covered.contains(&method)) continue;
      // The original runs as it is, so nothing would stop a dormant exchange.
      const auto branches = own_exchanges(method.uses, *method.flow, context_);
      if (!branches.empty()) {
        throw Refusal(codes::kOwnParallelism, branches.front().begin,
                      "this branch moves tokens between ranks, and the block would run gathered");
      }
    }
    return block;
  }

  [[nodiscard]] bool has_own_caller(const MethodFacts& method) const {
    const auto is_it = [&](const Node* mention) { return methods_.mentioned(*mention) == &method; };
    return std::ranges::any_of(reachable_, [&](const MethodFacts* other) {
      return !other->inherited && std::ranges::any_of(other->method_mentions, is_it) &&
             std::ranges::count(methods_.callees(method), other) == 0;
    });
  }

  void reach(const MethodFacts& method) {
    if (reachable_.contains(&method)) return;
    for (const MethodFacts* callee : methods_.callees(method)) reachable_.insert(callee);
  }

  // What is found by a weaker sign, beside the experts that a block calls, stays on every rank,
  // unless it is one more layer of those experts. Nor does it outdate a wrapper.
  void drop_needless_fallbacks() {
    const auto is_weak = [](const CandidateUse& use) {
      return use.candidate->fallback && !use.candidate->named && !use.candidate->stands;
    };
    bool has_others = false;
    std::set<const Node*> loops_over_layers;
    for (const MethodFacts& method : methods_) {
      for (const CandidateUse& use : method.uses) {
        const Candidate& other = *use.candidate;
        if (is_weak(use) || !(use.is_direct || other.stands)) continue;
        has_others = true;
        if (use.is_member && !other.stands && !other.set.name.ends_with("experts"))
          loops_over_layers.insert(&loop_or_statement(*use.value));
      }
    }
    if (!has_others) return;
    std::set<const Candidate*> layers;
    for (const MethodFacts& method : methods_) {
      for (const CandidateUse& use : method.uses) {
        if (use.is_member && loops_over_layers.contains(&loop_or_statement(*use.value)))
          layers.insert(use.candidate);
      }
    }
    for (MethodFacts& method : methods_) {
      std::erase_if(method.uses,
                    [&](auto& use) { return is_weak(use) && !layers.contains(use.candidate); });
    }
  }

  // The first place where a forward pass names the set, or null.
  [[nodiscard]] const Node* mention_of(const Candidate& candidate) const {
    for (const MethodFacts& method : methods_) {
      if (!reachable_.contains(&method) || method.inherited) continue;
      const Node* mention = find_node(method.function->body(), [&](const Node& node) {
        return !candidate.set.name.empty() &&
               set_named_by(node, method.function->receiver) == candidate.set.name;
      });
      if (mention != nullptr) return mention;
    }
    return nullptr;
  }

  void check_refused_layouts() const {
    for (const Candidate& candidate : candidates_) {
      if (const Node* mention = candidate.kind ? nullptr : mention_of(candidate)) {
        throw Refusal(codes::kUnsupportedLayout, mention->span.begin,
                      concat(quoted(*mention), ' ', candidate.cause));
      }
    }
  }

  void check_kinds() const {
    for (const Candidate* candidate : used_) {
      if (candidate->kind != RegionKind::kGather && !idle_.contains(candidate)) continue;
      const Node* mention = mention_of(*candidate);
      throw Refusal(codes::kUnsupportedLayout, mention != nullptr ? mention->span.begin : offset_,
                    concat("`self.", candidate->set.name, "` ",
                           candidate->kind == RegionKind::kGather
                               ? candidate->cause
                               : "is not called in a way that any rule knows"));
    }
  }

  // An attribute that is only named like experts, and never called, is left alone.
  void drop_idle_candidates() {
    std::set<const Candidate*> perhaps_called;
    for (const MethodFacts* method : reachable_) {
      for (const CandidateUse& use : method->uses) {
        const bool is_walk = use.call == nullptr && use.candidate->set.stack &&
                             use.value->is("attribute") &&
                             use.value->get("attribute").text != use.candidate->set.name;
        // Any object has methods, so those show no module.
        const bool is_called = use.call != nullptr && (call_of(*use.value) == use.call ||
                                                       called_name(*use.call) == "forward" ||
                                                       checkpoint_of(*use.value) == use.call);
        const bool counts =
            use.candidate->constructed || use.candidate->kind == RegionKind::kGather;
        if (!method->inherited && !is_walk && (is_called || counts)) used_.insert(use.candidate);
        const bool may_call =
            use.may_call || (use.candidate->unseen && calls_own_method(use, context_.vocabulary));
        if (!method->inherited && may_call) perhaps_called.insert(use.candidate);
      }
    }
    if (used_.empty()) used_ = perhaps_called;
    for (const Candidate& candidate : candidates_) {
      if (candidate.named && candidate.kind && used_.insert(&candidate).second)
        idle_.insert(&candidate);
    }
    for (MethodFacts& method : methods_) {
      std::erase_if(method.uses, [&](const CandidateUse& use) {
        return !used_.contains(use.candidate) && !(method.inherited && use.call != nullptr);
      });
      std::erase_if(method.need_stand_ins, [&](auto* one) { return !used_.contains(one); });
    }
  }

  [[noreturn]] static void refuse_read(const CandidateUse& use) {
    throw Refusal(codes::kExpertsRead, use.shown().span.begin,
                  concat(quoted(use.shown()), " uses experts that may live on another rank"));
  }

  // Nothing can stand in for a module that has all the experts. A path that a setting chooses in
  // place of the call is taken by all ranks together, though, and so can read the whole weights.
  void check_reads_of_modules() const {
    for (const MethodFacts& method : methods_) {
      for (const CandidateUse& use : method.uses) {
        const Candidate& candidate = *use.candidate;
        const bool is_module = candidate.set.stacked || (candidate.one_module && !use.is_member);
        if (!reachable_.contains(&method) || use.call != nullptr || !is_module) continue;
        const Node& statement = statement_of(*use.value);
        const bool replaces_call =
            is_alternative_to_calls(use, method.uses) && use.value->field == "object" &&
            (always_exits(*statement.parent) || has_call_beside(statement, method)) &&
            ranks_reach_together(*use.value, *method.flow, context_);
        if (!replaces_call) refuse_read(use);
      }
    }
  }

  // Stepwise serves calls. Code that takes all the experts' weights, or hands them on, needs them.
  void check_reads_of_members() const {
    const auto sends_work = [&](const MethodFacts* method) {
      std::vector<const CandidateUse*> uses;
      uses.reserve(method->uses.size());
      for (const CandidateUse& use : method->uses) uses.push_back(&use);
      return !expert_calls_among(uses, *method->flow, context_).calls.empty();
    };
    const bool has_calls = stacks_inline_ || std::ranges::any_of(reachable_, sends_work);
    for (const MethodFacts& method : methods_) {
      if (!reachable_.contains(&method)) continue;
      for (const CandidateUse& use : method.uses) {
        const bool takes_stack = use.candidate->set.stack && !use.is_member && !stacks_inline_ &&
                                 !is_alternative_to_calls(use, method.uses);
        if (use.call == nullptr && !use.may_call && (takes_stack || !has_calls)) refuse_read(use);
      }
    }
  }

  // Whether another arm of the statement's `if` calls experts.
  static bool has_call_beside(const Node& statement, const MethodFacts& method) {
    const Node* fork = statement.parent->parent;
    if (fork->is({"elif_clause", "else_clause"})) fork = fork->parent;
    return fork->is("if_statement") && std::ranges::any_of(method.uses, [&](const auto& use) {
             return use.call != nullptr && fork->contains(*use.call);
           });
  }

  [[nodiscard]] bool computes_with_whole_stacks() const {
    const auto takes_whole = [](const MethodFacts* method) {
      return std::ranges::any_of(method->uses, [](const CandidateUse& use) {
        return use.candidate->set.stack && !use.is_member;
      });
    };
    return std::ranges::any_of(reachable_, takes_whole) &&
           std::ranges::all_of(reachable_, [&](const MethodFacts* method) {
             return inline_code(method->uses, *method->flow, context_).has_value();
           });
  }

  [[nodiscard]] bool exchanges(const MethodFacts& method, const CandidateUse& use) const {
    return use.call != nullptr || (use.candidate->set.stack && stacks_inline_) ||
           (use.candidate->set.tensors && use.is_member && computes_in_loop(method));
  }

  static bool computes_in_loop(const MethodFacts& method) {
    return std::ranges::any_of(method.uses, [](const CandidateUse& use) {
      return use.is_member && enclosing_loop(*use.value) != nullptr;
    });
  }

  // A method that only reads experts gets no wrapper if its callers have one: called from outside,
  // as on one rank alone, it must not wait for the others.
  [[nodiscard]] bool is_entry(const MethodFacts& method) const {
    if (method.is_entry) return *method.is_entry;
    const auto makes_exchange = [&](const MethodFacts* callee) {
      return std::ranges::any_of(callee->uses, [&](auto& use) { return exchanges(*callee, use); });
    };
    const auto is_inherited_caller = [&](const MethodFacts* caller) {
      return caller->inherited && std::ranges::any_of(caller->method_mentions, [&](auto* mention) {
               return methods_.mentioned(*mention) == &method;
             });
    };
    return method.is_entry.emplace(method.is_forward() ||
                                   std::ranges::any_of(methods_.callees(method), makes_exchange) ||
                                   std::ranges::any_of(reachable_, is_inherited_caller));
  }

  [[nodiscard]] MethodUses uses_of(const MethodFacts& method) const {
    MethodUses uses{&*method.flow, &method.uses, {}, needs_stand_ins(method)};
    for (const Node* mention : method.method_mentions) {
      const MethodFacts* helper = methods_.mentioned(*mention);
      if (helper == nullptr) continue;
      for (const MethodFacts* callee : methods_.callees(*helper)) {
        const bool has_wrapper = is_entry(*callee);
        uses.needs_stand_ins |= !has_wrapper && needs_stand_ins(*callee);
        for (const CandidateUse& use : callee->uses) {
          if (use.call != nullptr || !use.candidate->set.stacked)
            uses.helpers.push_back({mention, &use, has_wrapper});
        }
      }
    }
    return uses;
  }

  [[nodiscard]] bool needs_stand_ins(const MethodFacts& method) const {
    return std::ranges::any_of(method.need_stand_ins, [&](const Candidate* candidate) {
      return !(candidate->set.stack && stacks_inline_);
    });
  }

  // Rounds and format 1's single exchanges cannot meet, so a class has the one or the other.
  void settle_format(BlockContract& block) const {
    const bool is_new =
        std::ranges::any_of(block.methods, &MethodContract::in_rounds) ||
        std::ranges::any_of(used_, [](auto* one) { return is_newly_held(one->set); });
    if (!is_new) return;
    block.format = 2;
    for (MethodContract& method : block.methods) {
      method.in_rounds |= !method.joined_sets.empty();
      method.joined_sets.clear();
    }
  }

  const std::vector<Candidate>& candidates_;
  const ClassContext& context_;
  std::size_t offset_;
  Methods methods_;
  std::set<const MethodFacts*> reachable_;
  std::set<const Candidate*> used_;
  std::set<const Candidate*> idle_;  // Named by the user, and used in no way that is understood.
  bool stacks_inline_ = false;
};

}  // namespace

BlockContract prove_block(const ClassInfo& info, const std::vector<Candidate>& candidates,
                          const ClassContext& context) {
  if (candidates.empty()) return {};
  return BlockProver(info, candidates, context).run();
}

}  // namespace epweave
