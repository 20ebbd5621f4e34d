#include "match/proof/own_parallelism.h"

#include <algorithm>

#include "contract/error.h"
#include "match/proof/agreement.h"
#include "syntax/nodes.h"
#include "text/strings.h"

namespace epweave {
namespace {

// Summing load statistics over ranks is fine; summing what the experts return is not.
bool takes_expert_data(const Node& collective, const std::vector<CandidateUse>& uses,
                       const Flow& flow) {
  for (const Node* argument : flow.uses(collective.get("arguments"))) {
    if (flow.is_receiver(*argument) || !flow.is_local(argument->text)) continue;
    const auto same = [&](const Node& node) {
      return node.is("identifier") && node.text == argument->text;
    };
    for (const CandidateUse& use : uses) {
      const Node& statement = statement_of(*use.value);
      for (const Node* later : statement.parent->children) {
        const bool with_call = later == &statement || (!use.candidate->set.stacked &&
                                                       later->span.begin > statement.span.begin);
        if (with_call && !later->contains(collective) && find_node(*later, same) != nullptr)
          return true;
      }
    }
  }
  return false;
}

}  // namespace

std::vector<Span> own_exchanges(const std::vector<CandidateUse>& uses, const Flow& flow,
                                const ClassContext& context) {
  const Node& body = flow.function().body();
  std::vector<Span> dormant;
  for (const Node* call : find_in_scope(body, {"call"})) {
    const Node& callee = call->get("function");
    const auto words = words_in(context.index.source(), callee.span);
    const auto named_in = [&](const NameList& names) {
      return std::ranges::any_of(
          words, [&](Span word) { return names.has(word.of(context.index.source())); });
    };
    if (!named_in(context.vocabulary.exchanges) &&
        !(named_in(context.vocabulary.collectives) && takes_expert_data(*call, uses, flow))) {
      continue;
    }
    const Node& statement = statement_of(*call);
    if (!is_conditional_within(statement, body)) {
      throw Refusal(codes::kOwnParallelism, call->span.begin,
                    concat(quoted(callee), " already moves tokens between ranks"));
    }
    dormant.push_back(statement.parent->children.front()->span);
  }
  return dormant;
}

}  // namespace epweave
