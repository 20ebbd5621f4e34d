#include "schedule/graph.h"

#include <algorithm>
#include <optional>
#include <set>

#include "contract/error.h"
#include "text/strings.h"

namespace epweave::schedule {
namespace {

using Producers = std::vector<std::vector<std::size_t>>;

// Every operator that is not placed waits for another such, so following them must come round.
Error cycle_error(const Graph& graph, const Producers& producers, const std::vector<bool>& placed) {
  std::vector<std::string> path;
  auto at =
      static_cast<std::size_t>(std::find(placed.begin(), placed.end(), false) - placed.begin());
  while (std::ranges::count(path, graph.operators[at].name) == 0) {
    path.push_back(graph.operators[at].name);
    at = *std::ranges::find_if(producers[at], [&](std::size_t other) { return !placed[other]; });
  }
  path.erase(path.begin(), std::ranges::find(path, graph.operators[at].name));
  path.push_back(graph.operators[at].name);
  std::ranges::reverse(path);
  return {codes::kBadGraph, concat("the operators form a cycle: ", join(path, " -> "))};
}

}  // namespace

Producers producers_of(const Graph& graph) {
  std::set<std::string_view> names;
  std::map<std::string_view, std::optional<std::size_t>> sources;
  const auto define = [&](std::string_view tensor, std::optional<std::size_t> source) {
    if (!sources.emplace(tensor, source).second) {
      throw Error(codes::kBadGraph, concat("duplicate tensor name `", tensor, '`'));
    }
  };
  for (const std::string& tensor : graph.inputs) define(tensor, std::nullopt);
  for (std::size_t at = 0; at < graph.operators.size(); ++at) {
    const Operator& op = graph.operators[at];
    if (!names.insert(op.name).second) {
      throw Error(codes::kBadGraph, concat("duplicate operator name `", op.name, '`'));
    }
    for (const std::string& tensor : op.outputs) define(tensor, at);
  }

  Producers producers;
  for (const Operator& op : graph.operators) {
    std::set<std::size_t> found;
    for (const std::string& tensor : op.inputs) {
      const auto source = sources.find(tensor);
      if (source == sources.end()) {
        throw Error(codes::kBadGraph,
                    concat('`', op.name, "` reads `", tensor,
                           "`, which is no operator's output and not in `inputs`"));
      }
      if (source->second) found.insert(*source->second);
    }
    producers.emplace_back(found.begin(), found.end());
  }
  return producers;
}

void sort_operators(Graph& graph) {
  const Producers producers = producers_of(graph);
  std::vector<bool> placed(producers.size());
  const auto is_placed = [&](std::size_t at) -> bool { return placed[at]; };
  std::vector<Operator> sorted;
  while (sorted.size() < producers.size()) {
    std::size_t next = 0;
    while (next < producers.size() &&
           (placed[next] || !std::ranges::all_of(producers[next], is_placed))) {
      ++next;
    }
    if (next == producers.size()) throw cycle_error(graph, producers, placed);
    placed[next] = true;
    sorted.push_back(graph.operators[next]);
  }
  graph.operators = std::move(sorted);
}

std::vector<std::string> propagate_splits(Graph& graph) {
  std::vector<std::string> warnings;
  std::map<std::string, std::int64_t> splits;  // A tensor that is absent is whole.
  for (Operator& op : graph.operators) {
    const auto unmet = std::ranges::find_if(op.required_splits, [&](const auto& required) {
      return !splits.contains(required.first) || splits.at(required.first) != required.second;
    });
    if (unmet != op.required_splits.end()) {
      const auto& [tensor, dimension] = *unmet;
      op.axes = {.peer = op.fill != Fill::kCompute};
      warnings.push_back(concat(
          '`', op.name, "` gets one task", op.axes.peer ? " for each peer" : "", ": it needs `",
          tensor, "` split on dimension ", dimension, ", which is ",
          splits.contains(tensor) ? concat("split on dimension ", splits.at(tensor)) : "whole"));
    } else if (op.axes.expert || op.axes.tile || op.axes.worker || op.axes.peer) {
      for (const std::string& tensor : op.outputs) splits[tensor] = op.output_split;
    }
  }
  return warnings;
}

}  // namespace epweave::schedule
