#include "plan/report.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>

#include "text/strings.h"

namespace epweave {
namespace {

constexpr std::string_view kPrefixes = "KMGTP";

std::string fixed(double number, int digits) {
  std::array<char, 64> text{};
  return {text.data(),
          std::to_chars(text.begin(), text.end(), number, std::chars_format::fixed, digits).ptr};
}

std::string with_commas(std::int64_t number) {
  std::string text = std::to_string(number);
  for (std::size_t at = text.size(); at > 3; at -= 3) text.insert(at - 3, 1, ',');
  return text;
}

std::string aligned(const std::vector<std::vector<std::string>>& rows) {
  std::string text;
  for (const auto& row : rows) {
    for (std::size_t column = 0; column < row.size(); ++column) {
      std::size_t width = 0;
      for (const auto& other : rows) width = std::max(width, other[column].size());
      text +=
          concat(std::string(width - row[column].size() + (column > 0 ? 2 : 0), ' '), row[column]);
    }
    text += '\n';
  }
  return text;
}

std::string table(const Planning& planning) {
  std::vector<std::vector<std::string>> rows{{"", "ep", "weights", "gradients", "optimizer",
                                              "buffers", "memory", "exchange", "sync", "off node"}};
  if (planning.workload.memory) rows[0].emplace_back("fits");
  for (const Costs& costs : planning.ranking) {
    std::vector<std::string> row{rows.size() == 1 ? "*" : "", std::to_string(costs.ep)};
    for (const std::int64_t bytes :
         {costs.weights, costs.gradients, costs.optimizer, costs.buffers, costs.memory(),
          costs.exchange_sent, costs.sync_sent, costs.off_node}) {
      row.push_back(format_bytes(bytes));
    }
    if (costs.fits) row.emplace_back(*costs.fits ? "yes" : "no");
    rows.push_back(std::move(row));
  }
  return aligned(rows);
}

std::string blocks_line(const Plan& plan, bool names_are_real) {
  std::vector<std::pair<std::string, int>> kinds;
  for (const PlannedBoundary& boundary : plan.boundaries) {
    const std::string kind = names_are_real
                                 ? concat(boundary.class_name, " (", name_of(boundary.form), ')')
                                 : "MoE layers";
    const auto known = std::ranges::find(kinds, kind, &std::pair<std::string, int>::first);
    ++(known == kinds.end() ? kinds.emplace_back(kind, 0) : *known).second;
  }
  std::string line;
  for (const auto& [kind, count] : kinds) line += concat(count, ' ', kind, ", ");
  return concat(line, plan.experts, " experts", plan.top_k > 0 ? concat(", top ", plan.top_k) : "");
}

std::string notes(const Planning& planning) {
  const Plan& plan = planning.plan;
  const Workload& workload = planning.workload;
  std::string text =
      concat("Memory is that of the fullest rank. It leaves out activations, ",
             workload.inference ? "the KV cache" : "master weights",
             " and the\nframework's own. Traffic is what a rank sends in a step under balanced "
             "routing: rows "
             "for\nexperts (exchange), and ",
             workload.inference ? "sharded weights" : "weights' gradients", " (sync).\n");
  if (plan.dims.tp > 1) text += "Tensor parallelism is taken to divide all dense weights evenly.\n";
  if (plan.dims.tp * plan.dims.cp * plan.dims.pp > 1) {
    text += "The traffic of tensor, context and pipeline parallelism is left out.\n";
  }
  if (plan.top_k == 0) text += "The config gives no top-k, so traffic is for one choice a token.\n";
  if (plan.hidden_size == 0) text += "The config gives no hidden size, so rows are left out.\n";
  if (!workload.memory && planning.ranking.size() > 1) {
    text += "This is ranked by weights. With --memory, it is the least traffic that fits.\n";
  }
  return text;
}

}  // namespace

std::string format_bytes(std::int64_t bytes) {
  if (bytes < 1024) return concat(bytes, " B");
  auto amount = static_cast<double>(bytes) / 1024;
  std::size_t prefix = 0;
  for (; amount >= 1024 && prefix + 1 < kPrefixes.size(); ++prefix) amount /= 1024;
  return concat(fixed(amount, 1), ' ', kPrefixes[prefix], "iB");
}

std::optional<std::int64_t> parse_bytes(std::string_view text) {
  double amount = 0;
  const auto parsed = std::from_chars(text.begin(), text.end(), amount, std::chars_format::fixed);
  std::string unit(parsed.ptr, text.end());
  std::erase(unit, ' ');
  for (char& letter : unit)
    letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  if (!unit.empty() && unit != "B") {
    const std::size_t prefix = kPrefixes.find(unit[0]);
    if (prefix == std::string_view::npos || !is_one_of(unit.substr(1), {"B", "IB"}))
      return std::nullopt;
    amount *= std::pow(unit.size() == 3 ? 1024 : 1000, prefix + 1);
  }
  if (parsed.ec != std::errc() || !(amount >= 1 && amount < 1e18)) return std::nullopt;
  return std::llround(amount);
}

std::string planning_text(const Planning& planning, const ModelSizes& model, bool names_are_real) {
  const Plan& plan = planning.plan;
  const ParallelDims& dims = plan.dims;
  const Workload& workload = planning.workload;
  std::string text = concat(
      "Blocks      ", blocks_line(plan, names_are_real), names_are_real ? "" : " (estimate)",
      "\nParameters  ", with_commas(plan.total_parameters), " of ", model.element_bytes, " bytes, ",
      with_commas(plan.expert_parameters), " in routed experts", plan.exact ? "" : " (estimate)",
      "\nLayout      ", dims.world_size(), " ranks = pp ", dims.pp, " x dp ", dims.dp, " x cp ",
      dims.cp, " x tp ", dims.tp, ", with ep ", dims.ep,
      dims.sequence_parallel ? ", sequence parallel" : "",
      dims.loss_parallel ? ", loss parallel" : "", "\nWorkload    ",
      workload.inference ? "inference" : "training with AdamW", ", ", with_commas(workload.tokens),
      " tokens a rank, ", workload.gpus_per_node, " ranks a node",
      workload.memory ? concat(", ", format_bytes(*workload.memory), " each") : "",
      workload.shard_dense ? ", dense weights sharded" : "", '\n');
  if (const auto& balance = planning.balance) {
    text += concat("Imbalance   ", fixed(balance->before, 3), " before, ", fixed(balance->after, 3),
                   " after (the busiest rank over the mean, in ", balance->blocks, " of ",
                   plan.boundaries.size(), " blocks)\n");
  }
  return concat(text, '\n', table(planning), '\n', notes(planning));
}

}  // namespace epweave
