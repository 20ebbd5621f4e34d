#include "match/proof/fission.h"

#include <algorithm>
#include <optional>

#include "contract/error.h"
#include "match/proof/agreement.h"
#include "match/proof/halves.h"
#include "match/proof/kept_values.h"
#include "syntax/nodes.h"
#include "text/strings.h"

namespace epweave {
namespace {

[[noreturn]] void refuse_at(const Code& code, const Node& node, const std::string& cause) {
  throw Refusal(code, node.span.begin, cause);
}

const Node* enclosing_loop(const Node& node) {
  for (const Node* child = &node; !opens_scope(*child->parent); child = child->parent) {
    if (is_loop(*child->parent) && child->field == "body") return child->parent;
  }
  return nullptr;
}

// Jumps under `statement` that leave it.
bool jumps_out(const Node& statement, std::string_view type) {
  return std::ranges::any_of(find_in_scope(statement, {type}), [&](const Node* jump) {
    const Node* loop = enclosing_loop(*jump);
    return loop == nullptr || !statement.contains(*loop);
  });
}

class LoopSplitter {
 public:
  LoopSplitter(const Node& call, const std::vector<const Node*>& all_calls, const Flow& flow,
               const ClassContext& context)
      : call_(call), all_calls_(all_calls), flow_(flow), context_(context) {}

  [[nodiscard]] SplitLoop split_loop(const Node& loop) const {
    const Node& statement = statement_of(call_);
    check_contents(loop);
    check_path(statement, loop);
    const auto& siblings = statement.parent->children;
    Halves halves{&loop, &call_, {std::ranges::find(siblings, &statement), siblings.end()}};
    const Aliases aliases(flow_, context_, &call_, &enclosing_loop(call_)->get("body"));
    while (const Node* needed = needed_by_first_half(halves, aliases)) {
      std::erase(halves.second, needed);
    }
    check_moved_statements(halves);

    const MemoryCheck memory(halves, flow_, context_, aliases);
    SplitLoop site{member_call(halves, memory),
                   loop.span,
                   {},
                   memory.guarded_reads(),
                   memory.guarded_writes()};
    for (const Node* part : halves.second) site.second_half.push_back(part->span);
    const auto shared = std::ranges::find_first_of(site.guarded_reads, site.guarded_writes);
    if (shared != site.guarded_reads.end()) {
      refuse_at(codes::kLoopState, loop,
                concat('`', *shared,
                       "` is changed in the loop and may share memory with another "
                       "value that the loop changes"));
    }
    return site;
  }

  [[nodiscard]] SplitComprehension split_comprehension(const Node& whole) const {
    const Node& element = whole.get("body");
    check_contents(whole);
    if (!element.contains(call_) || is_conditional_within(call_, element)) {
      refuse_at(codes::kLoopShape, call_,
                "the expert call is in a filter or condition of the comprehension");
    }
    const Halves halves{&whole, &call_, {&element}};
    const Aliases aliases(flow_, context_, &call_, nullptr);
    const MemoryCheck memory(halves, flow_, context_, aliases);
    if (!memory.hazards().empty() || !memory.guarded_writes().empty()) {
      refuse_at(codes::kLoopState, whole,
                "the comprehension changes a value that its other iterations may read");
    }
    return {member_call(halves, memory),
            element.span,
            {whole.children[1]->span.begin, whole.children.back()->span.end}};
  }

 private:
  void check_contents(const Node& whole) const {
    for (const Node* other : all_calls_) {
      if (other != &call_ && whole.contains(*other)) {
        refuse_at(codes::kLoopShape,
                  *std::max(other, &call_,
                            [](auto* a, auto* b) { return a->span.begin < b->span.begin; }),
                  "the loop calls experts in more than one place");
      }
    }
    walk(whole, [&](const Node& node) {
      if (node.is("return_statement")) refuse_at(codes::kLoopExit, node, "the loop returns");
      // A generator that is kept would read its variables later than it seems to.
      const bool lazy = node.is("generator_expression") && call_taking(node) == nullptr;
      const bool rebinds =
          node.is("delete_statement") ||
          (node.is("named_expression") && &statement_of(node) == &statement_of(call_));
      if (opens_scope(node) || lazy || rebinds) {
        refuse_at(codes::kLoopShape, node, concat(quoted(node), " cannot be moved safely"));
      }
      return true;
    });
    const auto shared =
        find_in_scope(flow_.function().body(), {"global_statement", "nonlocal_statement"});
    if (!shared.empty()) {
      refuse_at(codes::kLoopState, *shared.front(), "other code can change the loop's variables");
    }
  }

  void check_path(const Node& statement, const Node& loop) const {
    if (!statement.is("expression_statement") || is_conditional_within(call_, statement)) {
      refuse_at(codes::kLoopShape, call_, "the expert is called inside a test or condition");
    }
    for (const Node* outer = statement.parent; outer != loop.parent; outer = outer->parent) {
      if (is_loop(*outer) && outer->find("alternative") != nullptr) {
        refuse_at(codes::kLoopShape, outer->get("alternative"), "the loop has an `else`");
      }
      if (!is_loop(*outer) && !outer->is({"block", "if_statement", "elif_clause", "else_clause"})) {
        refuse_at(codes::kLoopShape, *outer,
                  "the expert is called inside `with`, `try` or `match`, which would no longer "
                  "surround it");
      }
    }
  }

  // A second-half statement that must run before later iterations start, such as the update of a
  // running offset. If that is the expert's own statement, there is feedback.
  [[nodiscard]] const Node* needed_by_first_half(const Halves& halves,
                                                 const Aliases& aliases) const {
    const auto statement_with = [&](const Node& node, const Node& reader, std::string_view verb) {
      const Node* statement = *std::ranges::find_if(
          halves.second, [&](const Node* part) { return part->contains(node); });
      if (statement != halves.second.front()) return statement;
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
      if (jumps_out(*part, "break_statement")) return part;
    }
    for (const Node* use : flow_.uses(*halves.whole)) {
      if (!halves.in_first(*use)) continue;
      for (const Reach reach : flow_.reaching(*use).bindings) {
        const Node& target = *reach.binding->target;
        if (halves.in_second(target)) return statement_with(target, *use, "assigns");
      }
    }
    const MemoryCheck memory(halves, flow_, context_, aliases);
    for (const Hazard& hazard : memory.hazards()) {
      if (hazard.from_second) return statement_with(*hazard.write, *hazard.other, "can change");
    }
    return nullptr;
  }

  // Late statements now run ahead of the second half, so neither may decide whether the other runs.
  void check_moved_statements(const Halves& halves) const {
    const Node& last = *halves.second.back();
    for (const Node* sibling : last.parent->children) {
      if (halves.is_late(*sibling) && sibling->span.begin < last.span.begin &&
          (jumps_out(*sibling, "break_statement") || jumps_out(*sibling, "continue_statement"))) {
        refuse_at(codes::kLoopExit, *sibling,
                  "the loop can move on before it uses the expert's output");
      }
    }
    for (const Node* part : halves.second) {
      if (!jumps_out(*part, "continue_statement")) continue;
      const auto skipped = [&](const Node& node) {
        return node.span.begin >= part->span.end && halves.is_late(node);
      };
      if (find_node(*enclosing_loop(call_), skipped) != nullptr) {
        refuse_at(codes::kLoopExit, *part,
                  "a `continue` after the expert call skips code that later iterations depend on");
      }
    }
  }

  [[nodiscard]] MemberCall member_call(const Halves& halves, const MemoryCheck& memory) const {
    return {call_.span, call_.get("function").span, arguments_of(call_).front()->span,
            kept_values(halves, flow_, memory.hazards())};
  }

  const Node& call_;
  const std::vector<const Node*>& all_calls_;
  const Flow& flow_;
  const ClassContext& context_;
};

}  // namespace

Fission split_at(const Node& call, const std::vector<const Node*>& all_calls, const Flow& flow,
                 const ClassContext& context) {
  const auto arguments = arguments_of(call);
  if (arguments.size() != 1 || context.index.is_starred(*arguments.front()) ||
      arguments.front()->is({"keyword_argument", "dictionary_splat", "generator_expression"})) {
    refuse_at(codes::kCallShape, call, concat(quoted(call), " passes more than the rows"));
  }
  const LoopSplitter splitter(call, all_calls, flow, context);
  for (const Node* outer = &call; !outer->is("block"); outer = outer->parent) {
    if (opens_scope(*outer)) {
      refuse_at(codes::kMethodShape, call, "the experts are called inside a nested function");
    }
    if (is_comprehension(*outer)) return {outer, splitter.split_comprehension(*outer)};
  }
  std::vector<const Node*> loops;
  for (const Node* loop = enclosing_loop(call); loop != nullptr; loop = enclosing_loop(*loop)) {
    if (!flow.function().body().contains(*loop)) break;
    loops.insert(loops.begin(), loop);
  }
  if (loops.empty()) {
    refuse_at(codes::kLoopShape, call, concat(quoted(call), " is in no loop over the experts"));
  }
  // The outermost loop needs the fewest exchanges. An inner one will do if ranks agree on the rest.
  std::optional<Refusal> reason;
  for (const Node* loop : loops) {
    try {
      static_cast<void>(ranks_reach_together(*loop, flow, context));
      return {loop, splitter.split_loop(*loop)};
    } catch (const Refusal& refusal) {
      if (!reason) reason = refusal;
    }
  }
  throw Refusal(*reason);
}

}  // namespace epweave
