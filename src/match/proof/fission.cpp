#include "match/proof/fission.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <set>

#include "contract/error.h"
#include "match/proof/agreement.h"
#include "match/proof/arms.h"
#include "match/proof/halves.h"
#include "match/proof/kept_values.h"
#include "syntax/nodes.h"
#include "text/strings.h"

namespace epweave {
namespace {

[[noreturn]] void refuse_at(const Code& code, const Node& node, const std::string& cause) {
  throw Refusal(code, node.span.begin, cause);
}

// Jumps under `statement` that leave it.
bool jumps_out(const Node& statement, std::string_view type) {
  return std::ranges::any_of(find_in_scope(statement, {type}), [&](const Node* jump) {
    const Node* loop = enclosing_loop(*jump);
    return loop == nullptr || !statement.contains(*loop);
  });
}

// What deletes only variables. The split loop holds their values until the exchange anyway.
bool deletes_names(const Node& node) {
  return node.is("delete_statement") && find_node(node, [](const Node& part) {
                                          return part.is({"subscript", "attribute"});
                                        }) == nullptr;
}

// The statement, and those after it that always run with it.
std::vector<const Node*> statements_from(const Node& statement) {
  std::vector<const Node*> rest{&statement};
  for (const Node* inner = &statement;; inner = inner->parent->parent) {
    const auto& siblings = inner->parent->children;
    rest.insert(rest.end(), std::ranges::find(siblings, inner) + 1, siblings.end());
    if (!inner->parent->parent->is("with_statement")) return rest;
  }
}

class LoopSplitter {
 public:
  LoopSplitter(const Node& whole, const MethodCalls& calls,
               const std::vector<const Node*>& obstacles, const Flow& flow,
               const ClassContext& context)
      : whole_(whole), flow_(flow), context_(context) {
    for (const ExpertCall& call : calls.calls) {
      if (whole.contains(*call.node)) calls_.push_back(&call);
    }
    for (const Node* other : obstacles) {
      if (whole.contains(*other)) refuse_second_call(*other);
    }
    for (const ExpertCall* call : calls_) {
      owners_calls_.push_back(call->node);
      owners_calls_.insert(owners_calls_.end(), call->inner_calls.begin(), call->inner_calls.end());
    }
    for (const CandidateUse* read : calls.reads) {
      const Node& user = *read->value->parent;
      if (call_of(user) != nullptr && context.vocabulary.walkers.has(called_name(*call_of(user))))
        owners_calls_.push_back(call_of(user));
    }
    check_contents();
  }

  [[nodiscard]] Fission split_loop() {
    for (const ExpertCall* call : calls_) check_path(*call->node);
    std::optional<Refusal> reason;
    if (calls_.size() == 1) {
      const Node& statement = statement_of(*calls_.front()->node);
      const std::vector<const Node*> rest = statements_from(statement);
      try {
        return split({&whole_, {{calls_.front(), &statement, false, rest}}, rest, false});
      } catch (const Refusal& refusal) {
        reason = refusal;
      }
    }
    std::optional<Halves> halves = cut_every_path(whole_, calls_);
    if (!reason && !halves) refuse_second_call(*calls_.back()->node);
    if (reason && (!halves || halves->cuts.size() == 1)) throw Refusal(*reason);
    return split(std::move(*halves));
  }

  [[nodiscard]] Fission split_comprehension() const {
    if (calls_.size() > 1) refuse_second_call(*calls_.back()->node);
    const ExpertCall& call = *calls_.front();
    const Node& element = whole_.get("body");
    if (!element.contains(*call.node) || is_conditional_within(*call.node, element)) {
      refuse_at(codes::kLoopShape, *call.node,
                "the expert call is in a filter or condition of the comprehension");
    }
    const Halves halves{&whole_, {{&call, &element, false, {&element}}}, {&element}, false};
    const Aliases aliases(flow_, context_, call.node, nullptr, owners_calls_);
    const MemoryCheck memory(halves, flow_, context_, aliases);
    if (!memory.hazards().empty() || !memory.guarded_writes().empty()) {
      refuse_at(codes::kLoopState, whole_,
                "the comprehension changes a value that its other iterations may read");
    }
    const Span clauses{whole_.children[1]->span.begin, whole_.children.back()->span.end};
    return {&whole_, calls_,
            SplitComprehension{call.spelling, kept_values(halves, halves.cuts.front(), flow_, {}),
                               element.span, clauses},
            !call.is_plain(context_.index)};
  }

 private:
  [[noreturn]] static void refuse_second_call(const Node& call) {
    refuse_at(codes::kLoopShape, call, "one pass of the loop can use experts more than once");
  }

  [[nodiscard]] Fission split(Halves halves) const {
    const Node& first_call = *calls_.front()->node;
    const Aliases aliases(flow_, context_, &first_call, &enclosing_loop(first_call)->get("body"),
                          owners_calls_);
    for (bool moved = true; moved;) {
      const std::set<const Node*> needed = needed_by_first_half(halves, aliases);
      moved = std::erase_if(halves.second, [&](auto* part) { return needed.contains(part); }) > 0;
    }
    for (const Cut& cut : halves.cuts) check_moved_statements(halves, cut);

    const MemoryCheck memory(halves, flow_, context_, aliases);
    SplitLoop site{whole_.span, {}, memory.guarded_reads(), memory.guarded_writes(), modes_};
    check_hazards(halves, flow_, memory.hazards());
    for (const Cut& cut : halves.cuts) {
      Arm arm{{},
              cut.start->span,
              cut.is_implied,
              {},
              kept_values(halves, cut, flow_, memory.hazards())};
      if (cut.call != nullptr) arm.call = cut.call->spelling;
      for (const Node* part : halves.second_of(cut)) arm.second_half.push_back(part->span);
      if (!arm.second_half.empty()) site.arms.push_back(std::move(arm));
    }
    const auto shared = std::ranges::find_first_of(site.guarded_reads, site.guarded_writes);
    if (shared != site.guarded_reads.end()) {
      refuse_at(codes::kLoopState, whole_,
                concat('`', *shared,
                       "` is changed in the loop and may share memory with another "
                       "value that the loop changes"));
    }
    const bool needs_rounds = halves.every_path || !calls_.front()->is_plain(context_.index) ||
                              find_node(whole_, deletes_names) != nullptr;
    return {&whole_, calls_, std::move(site), needs_rounds};
  }

  void check_contents() const {
    for (const ExpertCall* call : calls_) {
      for (const Node* argument :
           call->spelling.code ? std::vector<const Node*>() : arguments_of(*call->node)) {
        if (argument->is("generator_expression") ||
            (argument->is("keyword_argument") && argument->get("name").text == "keep")) {
          refuse_at(codes::kCallShape, *argument, concat("an expert is given ", quoted(*argument)));
        }
      }
    }
    walk(whole_, [&](const Node& node) {
      if (node.is("return_statement")) refuse_at(codes::kLoopExit, node, "the loop returns");
      // A generator that is kept would read its variables later than it seems to.
      const bool lazy = node.is("generator_expression") && call_taking(node) == nullptr;
      const bool rebinds =
          (node.is("delete_statement") && !deletes_names(node)) ||
          (node.is("named_expression") && std::ranges::any_of(calls_, [&](const ExpertCall* call) {
             return &statement_of(node) == &statement_of(*call->node);
           }));
      if (opens_scope(node) || lazy || rebinds) {
        refuse_at(codes::kLoopShape, node, concat(quoted(node), " cannot be moved safely"));
      }
      return true;
    });
    for (const std::string_view type : {"global_statement", "nonlocal_statement"}) {
      for (const Node* shared : flow_.all(type)) {
        refuse_at(codes::kLoopState, *shared, "other code can change the loop's variables");
      }
    }
  }

  void check_path(const Node& call) {
    const Node& statement = statement_of(call);
    if (!statement.is("expression_statement") || is_conditional_within(call, statement)) {
      refuse_at(codes::kLoopShape, call, "the expert is called inside a test or condition");
    }
    for (const Node* outer = &call; outer != &statement; outer = outer->parent) {
      if (is_comprehension(*outer)) refuse_second_call(call);
    }
    for (const Node* outer = statement.parent; outer != whole_.parent; outer = outer->parent) {
      if (is_loop(*outer) && outer->find("alternative") != nullptr) {
        refuse_at(codes::kLoopShape, outer->get("alternative"), "the loop has an `else`");
      }
      if (outer->is("with_statement") && takes_context(*outer)) continue;
      if (!is_loop(*outer) && !outer->is({"block", "if_statement", "elif_clause", "else_clause"})) {
        refuse_at(codes::kLoopShape, *outer,
                  "the expert is called inside `with`, `try` or `match`, which would no longer "
                  "surround it");
      }
    }
  }

  // A label may stay behind. A mode is entered again for the exchange and for the second half.
  bool takes_context(const Node& with) {
    for (const Node* item : with.children.front()->children | std::views::reverse) {
      const Node& manager = unparenthesized(item->get("value"));
      const std::string_view name = manager.is("call") ? called_name(manager) : "";
      if (context_.vocabulary.modes.has(name) && calls_.size() == 1 && is_invariant(manager)) {
        modes_.insert(modes_.begin(), {manager.span, with.get("body").span});
      } else if (!context_.vocabulary.labels.has(name)) {
        return false;
      }
      owners_calls_.push_back(&manager);
    }
    return true;
  }

  // Whether the manager would be the same after the loop, even if it made no pass.
  [[nodiscard]] bool is_invariant(const Node& manager) const {
    const auto is_assigned = [&](const Node& value) {
      return std::ranges::any_of(flow_.bindings(),
                                 [&](const Binding& binding) {
                                   return binding.target->text == value.text &&
                                          whole_.contains(*binding.target);
                                 }) ||
             find_node(whole_, [&](const Node& node) {
               return node.field == "left" && node.is("attribute") && node.text == value.text;
             }) != nullptr;
    };
    return find_node(manager, [&](const Node& node) {
             if (node.is("call")) return &node != &manager;
             if (node.is("subscript")) return true;
             const bool is_local = is_variable(node) && flow_.is_local(node.text);
             return ((is_local || node.is("attribute")) && is_assigned(node)) ||
                    (is_local && flow_.reaching(node).maybe_unbound);
           }) == nullptr;
  }

  // Second-half statements that must run before later iterations start, such as the update of a
  // running offset. If one is the expert's own statement, there is feedback.
  [[nodiscard]] std::set<const Node*> needed_by_first_half(const Halves& halves,
                                                           const Aliases& aliases) const {
    const auto statement_with = [&](const Node& node, const Node& reader, std::string_view verb) {
      const Node* statement = *std::ranges::find_if(
          halves.second, [&](const Node* part) { return part->contains(node); });
      const auto holds_call = [&](const Cut& cut) {
        return cut.call != nullptr && cut.start == statement;
      };
      if (std::ranges::none_of(halves.cuts, holds_call)) return statement;
      const bool decides_exit =
          halves.is_late(reader) && jumps_out(statement_of(reader), "break_statement");
      if (decides_exit) {
        refuse_at(codes::kLoopExit, reader,
                  concat("the loop stops on ", quoted(reader), ", which needs an expert's output"));
      }
      refuse_at(
          codes::kFeedback, reader,
          concat(quoted(reader), " is needed before the next expert is called, but depends on ",
                 quoted(*statement), ", which ", verb, ' ', quoted(node)));
    };
    for (const Node* part : halves.second) {
      if (jumps_out(*part, "break_statement")) return {part};
    }
    std::set<const Node*> needed;
    std::vector<const Node*> uses = flow_.uses(*halves.whole);
    std::erase_if(uses, [&](const Node* use) { return !halves.in_first(*use); });
    for (std::size_t i = 0; i < uses.size(); ++i) {
      const Node* use = uses[i];
      for (const Reach reach : flow_.reaching(*use).bindings) {
        const Node& target = *reach.binding->target;
        if (!halves.in_second(target)) continue;
        // What a moved statement reads must move too.
        const Node* statement = statement_with(target, *use, "assigns");
        if (needed.insert(statement).second) {
          std::ranges::copy(flow_.uses(*statement), std::back_inserter(uses));
        }
      }
    }
    if (!needed.empty()) return needed;
    const MemoryCheck memory(halves, flow_, context_, aliases);
    for (const Hazard& hazard : memory.hazards()) {
      if (hazard.from_second)
        needed.insert(statement_with(*hazard.write, *hazard.other, "can change"));
    }
    return needed;
  }

  // Late statements now run ahead of the second half, so neither may decide whether the other runs.
  static void check_moved_statements(const Halves& halves, const Cut& cut) {
    const std::vector<const Node*> second = halves.second_of(cut);
    for (const Node* part : cut.rest) {
      if (!second.empty() && halves.is_late(*part) &&
          part->span.begin < second.back()->span.begin &&
          (jumps_out(*part, "break_statement") || jumps_out(*part, "continue_statement"))) {
        refuse_at(codes::kLoopExit, *part,
                  "the loop can move on before it uses the expert's output");
      }
    }
    for (const Node* part : second) {
      if (!jumps_out(*part, "continue_statement")) continue;
      const auto skipped = [&](const Node& node) {
        return node.span.begin >= part->span.end && halves.is_late(node);
      };
      if (find_node(*enclosing_loop(*part), skipped) != nullptr) {
        refuse_at(codes::kLoopExit, *part,
                  "a `continue` after the expert call skips code that later iterations depend on");
      }
    }
  }

  const Node& whole_;
  const Flow& flow_;
  const ClassContext& context_;
  std::vector<const ExpertCall*> calls_;
  std::vector<const Node*> owners_calls_;  // They make new tensors, and change nothing here.
  std::vector<Mode> modes_;
};

}  // namespace

Fission split_at(const ExpertCall& call, const MethodCalls& calls,
                 const std::vector<const Node*>& obstacles, const Flow& flow,
                 const ClassContext& context) {
  const Node& node = *call.node;
  for (const Node* outer = &node; outer != &flow.function().body(); outer = outer->parent) {
    if (opens_scope(*outer))
      refuse_at(codes::kLoopShape, node, "the experts are called inside a nested function");
  }
  for (const Node* outer = &node; !outer->is("block"); outer = outer->parent) {
    if (is_comprehension(*outer))
      return LoopSplitter(*outer, calls, obstacles, flow, context).split_comprehension();
  }
  std::vector<const Node*> loops;
  for (const Node* loop = enclosing_loop(node); loop != nullptr; loop = enclosing_loop(*loop)) {
    if (!flow.function().body().contains(*loop)) break;
    loops.insert(loops.begin(), loop);
  }
  if (loops.empty()) {
    refuse_at(codes::kLoopShape, node, concat(quoted(node), " is in no loop over the experts"));
  }
  // The outermost loop needs the fewest exchanges. An inner one will do if ranks agree on the rest.
  std::optional<Refusal> reason;
  for (const Node* loop : loops) {
    try {
      static_cast<void>(ranks_reach_together(*loop, flow, context));
      return LoopSplitter(*loop, calls, obstacles, flow, context).split_loop();
    } catch (const Refusal& refusal) {
      if (!reason) reason = refusal;
    }
  }
  throw Refusal(*reason);
}

}  // namespace epweave
