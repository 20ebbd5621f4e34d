#include "match/proof/methods.h"

#include <algorithm>
#include <unordered_set>

#include "contract/error.h"
#include "syntax/bounds.h"
#include "syntax/nodes.h"
#include "text/strings.h"

namespace epweave {

bool MethodFacts::calls() const { return std::ranges::any_of(uses, &CandidateUse::is_direct); }

bool MethodFacts::is_forward() const { return is_one_of(function->name, {"forward", "__call__"}); }

Methods::Methods(const ClassInfo& info, const std::vector<Candidate>& candidates,
                 const ClassContext& context)
    : context_(context) {
  for (const FunctionInfo& method : info.methods) survey(method, candidates, /*inherited=*/false);
  for (const auto& [name, method] : context.methods) {
    if (info.method(name) == nullptr) survey(*method, candidates, /*inherited=*/true);
  }
}

void Methods::survey(const FunctionInfo& function, const std::vector<Candidate>& candidates,
                     bool inherited) {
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
  for (const Candidate& candidate : candidates) {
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

const MethodFacts* Methods::mentioned(const Node& mention) const {
  const FunctionInfo* function = context_.methods.at(mention.get("attribute").text);
  const auto found = by_function_.find(function);
  return found == by_function_.end() ? nullptr : found->second;
}

const std::vector<const MethodFacts*>& Methods::callees(const MethodFacts& start) const {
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

}  // namespace epweave
