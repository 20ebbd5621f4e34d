#include "plan/report.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdlib>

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

std::string shown(double bytes) { return format_bytes(whole_bytes(bytes)); }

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
  const bool is_training = !planning.workload.inference;
  std::vector<std::vector<std::string>> rows{{"", "ep", "weights"}};
  const auto add = [](std::vector<std::string>& row, std::initializer_list<std::string> cells) {
    row.insert(row.end(), cells);
  };
  if (planning.is_searched) rows[0].insert(rows[0].begin() + 1, {"pp", "tp"});
  if (is_training) add(rows[0], {"gradients", "optimizer", "activations"});
  add(rows[0], {"peak", "exchange", "sync", "off node"});
  if (planning.workload.memory) rows[0].emplace_back("fits");
  for (const Costs& costs : planning.ranking) {
    const Memory& most = costs.memory.most;
    std::vector<std::string> row{rows.size() == 1 ? "*" : ""};
    if (planning.is_searched) add(row, {concat(costs.dims.pp), concat(costs.dims.tp)});
    add(row, {concat(costs.dims.ep), shown(most.weights)});
    if (is_training)
      add(row, {shown(most.gradients), shown(most.optimizer), shown(most.activations)});
    for (const std::int64_t bytes :
         {costs.peak(), costs.exchange_sent, costs.sync_sent, costs.off_node}) {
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

std::string workload_lines(const Workload& workload) {
  std::vector<std::string> parts{workload.inference ? "inference"
                                                    : "training with " + workload.optimizer};
  if (workload.lora_rank > 0) parts.push_back(concat("LoRA of rank ", workload.lora_rank));
  if (!workload.expert_format.empty())
    parts.push_back("frozen experts in " + workload.expert_format);
  if (workload.reference_model) parts.emplace_back("a reference model");
  if (workload.mixed) parts.emplace_back("mixed precision");
  if (workload.recompute && !workload.inference) parts.emplace_back("recomputation");
  if (workload.accumulate && !workload.inference) parts.emplace_back("accumulation");
  if (workload.eager_attention) parts.emplace_back("eager attention");
  if (workload.shard_dense) parts.emplace_back("dense weights sharded");
  if (workload.shard_experts) parts.emplace_back("experts sharded");
  return concat("Workload    ", join(parts, ", "), "\n            ", with_commas(workload.tokens),
                " tokens a rank, ", workload.gpus_per_node, " ranks a node",
                workload.memory ? concat(", ", format_bytes(*workload.memory), " each") : "", '\n');
}

std::string peak_lines(const Costs& costs) {
  constexpr std::size_t kPartsInALine = 4;
  std::string text = concat("Peak        ", format_bytes(costs.peak()), " in live tensors (",
                            costs.memory.peak.moment, ')');
  for (std::size_t count = 0; const auto& [name, bytes] : costs.memory.peak.parts()) {
    if (bytes < 1) continue;
    text += concat(count > 0 ? "," : "", count % kPartsInALine == 0 ? "\n            " : " ",
                   name == "kv_cache" ? "KV cache" : name, ' ', shown(bytes));
    ++count;
  }
  return text + '\n';
}

std::string notes(const Planning& planning, const ModelSizes& model) {
  const Plan& plan = planning.plan;
  const Workload& workload = planning.workload;
  std::string text = concat(
      "Memory is that of the fullest rank. Leave room for the allocator, the framework and uneven\n"
      "routing. Traffic is what a rank sends in a step: rows for experts (exchange), and\n",
      workload.inference ? "sharded weights" : "weights' gradients", " (sync).\n");
  if (workload.lora_rank > 0 && workload.reference_model) {
    text += "The reference model is this one with its adapters off, so it takes no memory.\n";
  }
  if (!workload.inference && !workload.mixed && model.element_bytes == 2 &&
      workload.lora_rank == 0 && workload.optimizer != "adamw-8bit") {
    text += "Weights and optimizer state have 16 bits. For float32 ones, use --precision mixed.\n";
  }
  if (std::ranges::any_of(model.layers, &SizedLayer::is_recurrent)) {
    text += "Layers with convolutions are counted by their projections, without their own state.\n";
  }
  if (planning.needs_sharding) text += concat("It ", kOnlySharded, ".\n");
  if (planning.is_searched) text += "Nothing fits with less tensor or pipeline parallelism.\n";
  if (!workload.inference && plan.dims.tp * plan.dims.pp > 1) {
    text += "The trainers run neither tp nor pp, so this takes a training loop of your own.\n";
  }
  if (plan.dims.tp > 1) text += "Tensor parallelism is taken to divide all dense weights evenly.\n";
  if (plan.dims.tp * plan.dims.cp * plan.dims.pp > 1) {
    text += "The traffic of tensor, context and pipeline parallelism is left out.\n";
  }
  if (workload.inference && model.dimensions.heads == 0)
    text += "The config gives no attention heads, so the KV cache is left out.\n";
  if (plan.top_k == 0) text += "The config gives no top-k, so each token is taken to choose one.\n";
  if (plan.hidden_size == 0)
    text += "The config gives no hidden size, so activations and rows are left out.\n";
  if (!workload.memory && planning.ranking.size() > 1) {
    text += "This is ranked by peak. With --memory, it is the least traffic that fits.\n";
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
  // Apple's from_chars reads only integers.
  const std::string digits(text.substr(0, text.find_first_not_of("0123456789.")));
  char* end = nullptr;
  double amount = std::strtod(digits.c_str(), &end);
  std::string unit(text.substr(end - digits.c_str()));
  std::erase(unit, ' ');
  for (char& letter : unit)
    letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  if (!unit.empty() && unit != "B") {
    const std::size_t prefix = kPrefixes.find(unit[0]);
    if (prefix == std::string_view::npos || !is_one_of(unit.substr(1), {"B", "IB"}))
      return std::nullopt;
    amount *= std::pow(unit.size() == 3 ? 1024 : 1000, prefix + 1);
  }
  if (amount < 1 || amount >= 1e18) return std::nullopt;
  return std::llround(amount);
}

std::string planning_text(const Planning& planning, const ModelSizes& model, bool names_are_real) {
  const Plan& plan = planning.plan;
  const ParallelDims& dims = plan.dims;
  std::string text =
      concat("Blocks      ", blocks_line(plan, names_are_real), names_are_real ? "" : " (estimate)",
             "\nParameters  ", with_commas(plan.total_parameters), " of ", model.element_bytes,
             " bytes, ", with_commas(plan.expert_parameters), " in routed experts",
             plan.exact ? "" : " (estimate)", "\nLayout      ", dims.world_size(), " ranks = pp ",
             dims.pp, " x dp ", dims.dp, " x cp ", dims.cp, " x tp ", dims.tp, ", with ep ",
             dims.ep, dims.sequence_parallel ? ", sequence parallel" : "",
             dims.loss_parallel ? ", loss parallel" : "", '\n', workload_lines(planning.workload),
             peak_lines(planning.ranking[0]));
  if (const auto& balance = planning.balance) {
    text += concat("Imbalance   ", fixed(balance->before, 3), " before, ", fixed(balance->after, 3),
                   " after (the busiest rank over the mean, in ", balance->blocks, " of ",
                   plan.boundaries.size(), " blocks)\n");
  }
  return concat(text, '\n', table(planning), '\n', notes(planning, model));
}

std::string shortfall_text(const Planning& planning) {
  const Costs& own = planning.ranking[0];
  std::string text = concat("with ep ", own.dims.ep, ", a rank needs ", format_bytes(own.peak()),
                            " and has ", format_bytes(*planning.workload.memory));
  if (const auto& nearest = planning.nearest; nearest && nearest->peak() < own.peak()) {
    text += concat("; with ", nearest->is_sharded ? "sharding, " : "", "pp ", nearest->dims.pp,
                   ", tp ", nearest->dims.tp, " and ep ", nearest->dims.ep, " it still needs ",
                   format_bytes(nearest->peak()));
  }
  return text;
}

}  // namespace epweave
