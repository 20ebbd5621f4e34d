#include "match/proof/block_prover.h"

#include <algorithm>
#include <deque>
#include <set>

#include "contract/error.h"
#include "match/proof/agreement.h"
#include "match/proof/fission.h"
#include "syntax/nodes.h"
#include "text/strings.h"

namespace epweave {
namespace {

struct ExpertCall {
  const Candidate* candidate = nullptr;
  const Node* node = nullptr;
};

struct MethodFacts {
  const FunctionInfo* function = nullptr;
  bool inherited = false;
  std::optional<Flow> flow;
  std::vector<ExpertCall> calls;  // In source order.
  std::vector<ExpertCall> non_call_uses;
  std::vector<const Node*> method_mentions;
};

void add_once(std::vector<std::string>& names, const std::string& name) {
  if (std::ranges::find(names, name) == names.end()) names.push_back(name);
}

class BlockProver {
 public:
  BlockProver(const ClassInfo& info, const std::vector<Candidate>& candidates,
              const ClassContext& context)
      : candidates_(candidates), context_(context) {
    for (const FunctionInfo& method : info.methods) survey(method, /*inherited=*/false);
    for (const auto& [name, method] : context.methods) {
      if (info.method(name) == nullptr) survey(*method, /*inherited=*/true);
    }
  }

  BlockContract run() {
    for (const MethodFacts& method : methods_) {
      const bool entry = !method.inherited && !method.calls.empty();
      if (entry || is_one_of(method.function->name, {"forward", "__call__"})) reach(method);
    }
    for (const MethodFacts* method : reachable_) {
      if (!method->inherited) {
        for (const ExpertCall& call : method->calls) called_.insert(call.candidate);
      }
    }
    check_non_call_uses();
    BlockContract block;
    if (called_.empty()) return block;
    for (const MethodFacts& method : methods_) {
      if (method.inherited || !reachable_.contains(&method)) continue;
      MethodContract contract = prove(method);
      if (contract.regions.empty() && contract.joined_sets.empty() &&
          contract.own_exchanges.empty()) {
        continue;
      }
      check_copyable(method, block);
      block.methods.push_back(std::move(contract));
    }
    return block;
  }

 private:
  void survey(const FunctionInfo& function, bool inherited) {
    // A constructor runs before the experts are sharded.
    if (function.receiver.empty() || function.name == "__init__") return;
    MethodFacts& method = methods_.emplace_back();
    method.function = &function;
    method.inherited = inherited;
    const Flow& flow = method.flow.emplace(function);
    for (const Candidate& candidate : candidates_) {
      if (!candidate.kind) continue;
      const ExpertUses uses = find_expert_uses(candidate.set, flow, context_);
      for (const Node* call : uses.calls) method.calls.push_back({&candidate, call});
      if (uses.non_call_use != nullptr)
        method.non_call_uses.push_back({&candidate, uses.non_call_use});
    }
    std::ranges::sort(method.calls, {}, [](const ExpertCall& call) { return call.node->span.end; });
    walk(function.body(), [&](const Node& node) {
      if (context_.methods.contains(own_attribute(node, function.receiver))) {
        method.method_mentions.push_back(&node);
      }
      return true;
    });
  }

  [[nodiscard]] const MethodFacts* mentioned(const Node& mention) const {
    const FunctionInfo* function = context_.methods.at(mention.get("attribute").text);
    const auto found = std::ranges::find(methods_, function, &MethodFacts::function);
    return found == methods_.end() ? nullptr : &*found;
  }

  // `start` and the methods that it can call.
  [[nodiscard]] std::vector<const MethodFacts*> callees(const MethodFacts& start) const {
    std::vector<const MethodFacts*> found{&start};
    for (std::size_t i = 0; i < found.size(); ++i) {
      for (const Node* mention : found[i]->method_mentions) {
        const MethodFacts* next = mentioned(*mention);
        if (next != nullptr && std::ranges::find(found, next) == found.end()) found.push_back(next);
      }
    }
    return found;
  }

  void reach(const MethodFacts& method) {
    if (reachable_.contains(&method)) return;
    for (const MethodFacts* callee : callees(method)) reachable_.insert(callee);
  }

  void check_non_call_uses() const {
    for (const MethodFacts& method : methods_) {
      if (!reachable_.contains(&method)) continue;
      for (const Candidate& candidate : candidates_) {
        const auto is_mention = [&](const Node& node) {
          return own_attribute(node, method.function->receiver) == candidate.set.name &&
                 node.is("attribute");
        };
        const Node* mention = candidate.kind || method.inherited
                                  ? nullptr
                                  : find_node(method.function->body(), is_mention);
        if (mention != nullptr) {
          throw Refusal(codes::kUnsupportedLayout, mention->span.begin,
                        concat(quoted(*mention), ' ', candidate.refusal));
        }
      }
      for (const auto& [candidate, node] : method.non_call_uses) {
        if (called_.contains(candidate) || (candidate->constructed && !method.inherited)) {
          throw Refusal(codes::kExpertsRead, node->span.begin,
                        concat(quoted(*node), " uses experts that may live on another rank"));
        }
      }
    }
  }

  [[nodiscard]] MethodContract prove(const MethodFacts& method) const {
    MethodContract contract;
    contract.name = method.function->name;
    contract.offset = method.function->node->span.begin;
    std::vector<const Node*> all_calls;
    // Each exchange, by where it ends: its set, and whether some rank could miss it.
    std::map<std::size_t, std::vector<std::pair<std::string, bool>>> exchanges;
    all_calls.reserve(method.calls.size());
    for (const ExpertCall& call : method.calls) all_calls.push_back(call.node);
    for (const Node* mention : method.method_mentions) {
      const MethodFacts* helper = mentioned(*mention);
      if (helper == nullptr) continue;
      for (const MethodFacts* callee : callees(*helper)) {
        for (const ExpertCall& call : callee->calls) {
          all_calls.push_back(mention);
          // A method that is only passed on, as to checkpoint(), is called once from there.
          const bool together = ranks_reach_together(*mention, *method.flow, context_);
          exchanges[mention->parent->span.end].emplace_back(call.candidate->set.name, !together);
        }
      }
    }
    for (const auto& [candidate, node] : method.calls) {
      Region& region = contract.regions.emplace_back();
      region.kind = *candidate->kind;
      region.experts = candidate->set.name;
      region.rule = candidate->rule;
      region.offset = node->span.begin;
      const Node* whole = node;
      if (candidate->set.stacked) {
        if (!node->get("arguments").is("argument_list")) {
          throw Refusal(codes::kCallShape, region.offset, "the experts are given a generator");
        }
        region.site = StackedCall{node->get("function").span, node->get("arguments").span};
      } else {
        const Fission fission = split_at(*node, all_calls, *method.flow, context_);
        whole = fission.whole;
        std::visit([&](const auto& site) { region.site = site; }, fission.site);
      }
      // A loop needs joining even when all ranks reach it: some may make no call in it.
      const bool together = ranks_reach_together(*whole, *method.flow, context_);
      exchanges[whole->span.end].emplace_back(region.experts, !together || whole != node);
    }
    for (const auto& [end, sets] : exchanges) {
      for (const auto& [set, needs_joining] : sets) {
        if (needs_joining) add_once(contract.joined_sets, set);
      }
    }
    contract.own_exchanges = own_exchanges(method);
    return contract;
  }

  [[nodiscard]] std::vector<Span> own_exchanges(const MethodFacts& method) const {
    const Node& body = method.function->body();
    std::vector<Span> dormant;
    for (const Node* call : find_in_scope(body, {"call"})) {
      const Node& callee = call->get("function");
      const auto words = words_in(context_.index.source(), callee.span);
      const auto named_in = [&](const NameList& names) {
        return std::ranges::any_of(
            words, [&](Span word) { return names.has(word.of(context_.index.source())); });
      };
      if (!named_in(context_.vocabulary.exchanges) &&
          !(named_in(context_.vocabulary.collectives) && takes_expert_data(*call, method))) {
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

  // Summing load statistics over ranks is fine; summing what the experts return is not.
  [[nodiscard]] static bool takes_expert_data(const Node& collective, const MethodFacts& method) {
    for (const Node* argument : method.flow->uses(collective.get("arguments"))) {
      if (method.flow->is_receiver(*argument) || !method.flow->is_local(argument->text)) continue;
      const auto same = [&](const Node& node) {
        return node.is("identifier") && node.text == argument->text;
      };
      for (const ExpertCall& call : method.calls) {
        const Node& statement = statement_of(*call.node);
        for (const Node* later : statement.parent->children) {
          const bool with_call = later == &statement || (!call.candidate->set.stacked &&
                                                         later->span.begin > statement.span.begin);
          if (with_call && !later->contains(collective) && find_node(*later, same) != nullptr)
            return true;
        }
      }
    }
    return false;
  }

  static void check_copyable(const MethodFacts& method, const BlockContract& earlier) {
    const FunctionInfo& function = *method.function;
    const auto refuse = [&](const Node& node, std::string_view why) {
      throw Refusal(codes::kMethodShape, node.span.begin, concat('`', function.name, "` ", why));
    };
    if (std::ranges::find(earlier.methods, function.name, &MethodContract::name) !=
        earlier.methods.end()) {
      refuse(*function.node, "is defined twice");
    }
    if (function.node->shape.starts_with("async")) refuse(*function.node, "is a coroutine");
    for (const Node* node : find_in_scope(function.body(), {"yield"}))
      refuse(*node, "is a generator");
    walk(function.body(), [&](const Node& node) {
      if (node.is("class_definition")) refuse(node, "defines a class");
      if (node.is("call") &&
          is_one_of(node.get("function").text, {"locals", "vars", "eval", "exec"})) {
        refuse(node, "reaches its variables by name");
      }
      // Such a line is itself edited, so the wrapper's copy of it could never be current.
      if (node.is("assignment") && node.get("left").text.ends_with("forward") &&
          node.text.find("MethodType") != std::string_view::npos) {
        refuse(node, "binds a `forward`");
      }
      return true;
    });
    for (const Binding& binding : method.flow->bindings()) {
      if (binding.kind != Binding::Kind::kParameter && binding.target->text == function.receiver) {
        refuse(*binding.target, "rebinds its own first parameter");
      }
    }
  }

  const std::vector<Candidate>& candidates_;
  const ClassContext& context_;
  std::deque<MethodFacts> methods_;
  std::set<const MethodFacts*> reachable_;
  std::set<const Candidate*> called_;
};

}  // namespace

BlockContract prove_block(const ClassInfo& info, const std::vector<Candidate>& candidates,
                          const ClassContext& context) {
  if (candidates.empty()) return {};
  return BlockProver(info, candidates, context).run();
}

}  // namespace epweave
