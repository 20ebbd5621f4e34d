#include "match/proof/expert_calls.h"

#include <algorithm>
#include <map>

#include "match/proof/expert_code.h"
#include "syntax/nodes.h"

namespace epweave {
namespace {

using Uses = std::vector<const CandidateUse*>;

// The block or comprehension that runs the node once each time that it runs.
const Node& run_with(const Node& node) {
  const Node* outer = node.parent;
  while (!outer->is("block") && !is_comprehension(*outer) && !opens_scope(*outer))
    outer = outer->parent;
  return *outer;
}

ExpertCall direct_call(const CandidateUse& use, const Flow& flow, const SourceIndex& index) {
  const Node& call = *use.call;
  ExpertCall found{&call, {&use}, argument_values(call), {}};
  std::erase(found.operands, &with_parentheses(*use.value));
  found.spelling.call = call.span;
  found.spelling.callee = call.get("function").span;
  for (const Node* argument : arguments_of(call))
    found.spelling.arguments.push_back(index.with_star(*argument));
  if (const Node* number = use.candidate->set.numbered ? number_given_to(call, flow) : nullptr)
    found.spelling.number = number->span;
  return found;
}

std::optional<ExpertCall> code_call(const Uses& uses, const Flow& flow,
                                    const ClassContext& context) {
  // TorchScript cannot parse a nested function, even in a branch that it skips.
  if (context.index.masked().find("jit.script") != std::string_view::npos) return std::nullopt;
  std::vector<const Node*> members;
  for (const CandidateUse* use : uses) members.push_back(use->value);
  const auto extent = extent_around(members, flow, context, /*may_end_in_variable=*/false);
  if (!extent || &run_with(*extent->result) != &run_with(*members.front())) return std::nullopt;
  auto found = code_of_members(*extent, members, flow, context);
  if (!found) return std::nullopt;
  ExpertCall call{extent->result, uses, std::move(found->operands), {}};
  for (const Node* part : extent->parts()) {
    for (const Node* inner : find_in_scope(*part, {"call"})) {
      const Node& callee = inner->get("function");
      const bool is_member =
          std::ranges::any_of(members, [&](auto* one) { return callee.contains(*one); });
      const bool is_whole = std::ranges::any_of(found->code.inputs, [&](const auto& input) {
        return std::ranges::find(input.uses, callee.span) != input.uses.end();
      });
      if (is_member || is_whole) call.inner_calls.push_back(inner);
    }
  }
  call.spelling.call = extent->result->span;
  call.spelling.code = std::move(found->code);
  return call;
}

}  // namespace

bool ExpertCall::is_plain(const SourceIndex& index) const {
  if (spelling.code || spelling.number || call_of(member()) != node) return false;
  const auto arguments = arguments_of(*node);
  return arguments.size() == 1 && !index.is_starred(*arguments.front()) &&
         !arguments.front()->is({"keyword_argument", "dictionary_splat"});
}

const Node* enclosing_loop(const Node& node) {
  for (const Node* child = &node; !opens_scope(*child->parent); child = child->parent) {
    if (is_loop(*child->parent) && child->field == "body") return child->parent;
  }
  return nullptr;
}

MethodCalls expert_calls_among(const Uses& uses, const Flow& flow, const ClassContext& context) {
  MethodCalls found;
  std::map<const Node*, Uses> groups;
  for (const CandidateUse* use : uses) {
    if (use->is_member) {
      groups[&run_with(*use->value)].push_back(use);
    } else if (use->call != nullptr) {
      found.calls.push_back(direct_call(*use, flow, context.index));
    } else {
      found.reads.push_back(use);
    }
  }
  for (const auto& [place, group] : groups) {
    const auto calls = [](const CandidateUse* use) { return use->call != nullptr; };
    // Weights that are only read, beside a call or outside any loop, are no expert's work.
    const bool computes = std::ranges::any_of(group, calls) ||
                          ((is_comprehension(*place) || enclosing_loop(*place) != nullptr) &&
                           std::ranges::none_of(uses, calls));
    const bool is_one_call = group.size() == 1 && calls(group.front());
    if (auto call = computes && !is_one_call ? code_call(group, flow, context) : std::nullopt) {
      found.calls.push_back(std::move(*call));
      continue;
    }
    for (const CandidateUse* use : group) {
      if (calls(use)) {
        found.calls.push_back(direct_call(*use, flow, context.index));
      } else {
        found.reads.push_back(use);
      }
    }
  }
  std::ranges::sort(found.calls, {}, [](const ExpertCall& call) { return call.node->span.end; });
  std::ranges::sort(found.reads, {},
                    [](const CandidateUse* use) { return use->value->span.begin; });
  return found;
}

}  // namespace epweave
