#include "match/proof/arms.h"

#include <algorithm>

#include "syntax/nodes.h"

namespace epweave {
namespace {

using Nodes = std::vector<const Node*>;

const Node& block_of(const Node* clause) {
  if (clause->is("block")) return *clause;
  return clause->get(clause->is("else_clause") ? "body" : "consequence");
}

// `if idle: ...; continue`, where there is more to it than the `continue`.
bool is_early_arm(const Node& statement) {
  if (!statement.is("if_statement") || statement.children.size() != 2) return false;
  const auto& body = statement.get("consequence").children;
  return body.size() > 1 && body.back()->is("continue_statement");
}

class PathCutter {
 public:
  PathCutter(const Node& whole, const std::vector<const ExpertCall*>& calls) : calls_(calls) {
    halves_.whole = &whole;
    halves_.every_path = true;
  }

  std::optional<Halves> run() {
    const Node* loop = enclosing_loop(*calls_.front()->node);
    const auto has_call = [](const Cut& cut) { return cut.call != nullptr; };
    if (!cut(loop->get("body"), {}) ||
        std::ranges::count_if(halves_.cuts, has_call) != std::ssize(calls_)) {
      return std::nullopt;
    }
    for (const Cut& cut : halves_.cuts)
      halves_.second.insert(halves_.second.end(), cut.rest.begin(), cut.rest.end());
    std::ranges::sort(halves_.second, {}, [](const Node* part) { return part->span.begin; });
    halves_.second.erase(std::ranges::unique(halves_.second).begin(), halves_.second.end());
    return std::move(halves_);
  }

 private:
  [[nodiscard]] const ExpertCall* call_in(const Node& node) const {
    const auto found = std::ranges::find_if(
        calls_, [&](const ExpertCall* call) { return node.contains(*call->node); });
    return found == calls_.end() ? nullptr : *found;
  }

  // `after` is what runs once the block has run to its end.
  bool cut(const Node& block, const Nodes& after) {
    const auto& statements = block.children;
    for (auto at = statements.begin(); at != statements.end(); ++at) {
      const Node& statement = **at;
      const ExpertCall* call = call_in(statement);
      if (call == nullptr) {
        if (is_early_arm(statement)) defer(statement.get("consequence"), {});
        continue;
      }
      Nodes rest(at + 1, statements.end());
      rest.insert(rest.end(), after.begin(), after.end());
      if (statement.is("if_statement")) return cut_arms(statement, rest);
      if (statement.is("with_statement")) return cut(statement.get("body"), rest);
      rest.insert(rest.begin(), &statement);
      halves_.cuts.push_back({call, &statement, false, std::move(rest)});
      return statement.is("expression_statement");
    }
    return false;
  }

  bool cut_arms(const Node& fork, const Nodes& after) {
    for (const Node* clause : fork.children) {
      if (clause->field == "condition") continue;
      const Node& block = block_of(clause);
      if (call_in(block) == nullptr) {
        defer(block, after);
      } else if (!cut(block, after)) {
        return false;
      }
    }
    if (!fork.children.back()->is("else_clause") && !after.empty())
      halves_.cuts.push_back({nullptr, &fork, true, after});
    return true;
  }

  void defer(const Node& block, const Nodes& after) {
    Nodes rest(block.children.begin(), block.children.end());
    if (always_exits(block)) {
      rest.pop_back();
    } else {
      rest.insert(rest.end(), after.begin(), after.end());
    }
    if (!rest.empty())
      halves_.cuts.push_back({nullptr, block.children.front(), false, std::move(rest)});
  }

  const std::vector<const ExpertCall*>& calls_;
  Halves halves_;
};

}  // namespace

std::optional<Halves> cut_every_path(const Node& whole,
                                     const std::vector<const ExpertCall*>& calls) {
  return PathCutter(whole, calls).run();
}

}  // namespace epweave
