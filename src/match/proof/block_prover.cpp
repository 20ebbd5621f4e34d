#include "match/proof/block_prover.h"

#include <algorithm>
#include <deque>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "contract/error.h"
#include "match/proof/agreement.h"
#include "match/proof/method_regions.h"
#include "match/proof/own_parallelism.h"
#include "syntax/bounds.h"
#include "syntax/nodes.h"
#include "text/strings.h"

namespace epweave {
namespace {

struct MethodFacts {
  const FunctionInfo* function = nullptr;
  bool inherited = false;
  std::optional<Flow> flow;
  std::vector<CandidateUse> uses;
  std::set<const Candidate*> need_stand_ins;
  std::vector<const Node*> method_mentions;
  // Worked out when first asked for, since each method of a chain asks about all that follow.
  mutable std::vector<const MethodFacts*> callees;
  mutable std::optional<bool> is_entry;

  // One that calls only their methods, as `reset_parameters` does, is no part of a forward pass.
  [[nodiscard]] bool calls() const { return std::ranges::any_of(uses, &CandidateUse::is_direct); }
  [[nodiscard]] bool is_forward() const {
    return is_one_of(function->name, {"forward", "__call__"});
  }
};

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
      : candidates_(candidates), context_(context), offset_(info.definition->name_span.begin) {
    for (const FunctionInfo& method : info.methods) survey(method, /*inherited=*/false);
    for (const auto& [name, method] : context.methods) {
      if (info.method(name) == nullptr) survey(*method, /*inherited=*/true);
    }
  }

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
      check_wrappable(method, block);
      check_copyable(method);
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
      const auto& inner = callees(method);
      if (method.inherited || !reachable_.contains(&method) ||
          !(none_does ? method.is_forward() : std::ranges::any_of(inner, uses_experts))) {
        return;
      }
      check_wrappable(method, block);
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
    const auto is_it = [&](const Node* mention) { return mentioned(*mention) == &method; };
    return std::ranges::any_of(reachable_, [&](const MethodFacts* other) {
      return !other->inherited && std::ranges::any_of(other->method_mentions, is_it) &&
             std::ranges::count(callees(method), other) == 0;
    });
  }

  void survey(const FunctionInfo& function, bool inherited) {
    // A constructor runs before the experts are sharded.
    if (function.receiver.empty() || function.name == "__init__") return;
    if (methods_.size() == limits::kAnalysedMethods) {
      throw Refusal(codes::kLimit, function.node->span.begin,
                    concat("the class has more than ", limits::kAnalysedMethods, " methods"));
    }
    MethodFacts& method = methods_.emplace_back();
    by_function_[&function] = &method;
    method.function = &function;
    method.inherited = inherited;
    const Flow& flow = method.flow.emplace(function);
    for (const Candidate& candidate : candidates_) {
      if (!candidate.kind) continue;
      const ExpertUses uses = find_expert_uses(candidate.set, flow, context_);
      for (const ExpertUse& use : uses.all) method.uses.push_back({use, &candidate});
      if (uses.needs_stand_ins) method.need_stand_ins.insert(&candidate);
    }
    std::ranges::stable_sort(method.uses, {}, [](const CandidateUse& use) {
      return (use.call != nullptr ? use.call : use.value)->span.end;
    });
    walk(function.body(), [&](const Node& node) {
      if (context_.methods.contains(own_attribute(node, function.receiver))) {
        method.method_mentions.push_back(&node);
      }
      return true;
    });
  }

  [[nodiscard]] const MethodFacts* mentioned(const Node& mention) const {
    const FunctionInfo* function = context_.methods.at(mention.get("attribute").text);
    const auto found = by_function_.find(function);
    return found == by_function_.end() ? nullptr : found->second;
  }

  // `start` and the methods that it can call.
  [[nodiscard]] const std::vector<const MethodFacts*>& callees(const MethodFacts& start) const {
    std::vector<const MethodFacts*>& found = start.callees;
    if (!found.empty()) return found;
    found.push_back(&start);
    std::unordered_set seen{&start};
    for (std::size_t i = 0; i < found.size(); ++i) {
      for (const Node* mention : found[i]->method_mentions) {
        const MethodFacts* next = mentioned(*mention);
        if (next != nullptr && seen.insert(next).second) found.push_back(next);
      }
    }
    return found;
  }

  void reach(const MethodFacts& method) {
    if (reachable_.contains(&method)) return;
    for (const MethodFacts* callee : callees(method)) reachable_.insert(callee);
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
               return mentioned(*mention) == &method;
             });
    };
    return method.is_entry.emplace(method.is_forward() ||
                                   std::ranges::any_of(callees(method), makes_exchange) ||
                                   std::ranges::any_of(reachable_, is_inherited_caller));
  }

  [[nodiscard]] MethodUses uses_of(const MethodFacts& method) const {
    MethodUses uses{&*method.flow, &method.uses, {}, needs_stand_ins(method)};
    for (const Node* mention : method.method_mentions) {
      const MethodFacts* helper = mentioned(*mention);
      if (helper == nullptr) continue;
      for (const MethodFacts* callee : callees(*helper)) {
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

  [[noreturn]] static void refuse_method(const FunctionInfo& function, const Node& node,
                                         std::string_view why) {
    throw Refusal(codes::kMethodShape, node.span.begin, concat('`', function.name, "` ", why));
  }

  static void check_wrappable(const MethodFacts& method, const BlockContract& earlier) {
    const FunctionInfo& function = *method.function;
    if (std::ranges::find(earlier.methods, function.name, &MethodContract::name) !=
        earlier.methods.end()) {
      refuse_method(function, *function.node, "is defined twice");
    }
    if (function.node->shape.starts_with("async"))
      refuse_method(function, *function.node, "is a coroutine");
    for (const Node* node : find_in_scope(function.body(), {"yield"}))
      refuse_method(function, *node, "is a generator");
    // Such a line is itself edited, which a split method does not allow for.
    const Node* install = find_node(function.body(), [](const Node& node) {
      return node.is("assignment") && node.get("left").text.ends_with("forward") &&
             node.text.find("MethodType") != std::string_view::npos;
    });
    if (install != nullptr) refuse_method(function, *install, "binds a `forward`");
  }

  static void check_copyable(const MethodFacts& method) {
    const FunctionInfo& function = *method.function;
    walk(function.body(), [&](const Node& node) {
      if (node.is("class_definition")) refuse_method(function, node, "defines a class");
      if (node.is("call") &&
          is_one_of(node.get("function").text, {"locals", "vars", "eval", "exec"})) {
        refuse_method(function, node, "reaches its variables by name");
      }
      return true;
    });
    for (const Binding& binding : method.flow->bindings()) {
      if (binding.kind != Binding::Kind::kParameter && binding.target->text == function.receiver) {
        refuse_method(function, *binding.target, "rebinds its own first parameter");
      }
    }
  }

  const std::vector<Candidate>& candidates_;
  const ClassContext& context_;
  std::size_t offset_;
  std::deque<MethodFacts> methods_;
  std::unordered_map<const FunctionInfo*, const MethodFacts*> by_function_;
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
