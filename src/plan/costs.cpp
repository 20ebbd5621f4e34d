#include "plan/costs.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace epweave {
namespace {

constexpr double kIndexBytes = 8;
constexpr double kRoutingWeightBytes = 4;
constexpr std::int64_t kAdamMoments = 2;
constexpr double kLargestFigure = 1e18;

double real(std::int64_t number) { return static_cast<double>(number); }
std::int64_t whole(double bytes) { return std::llround(std::min(bytes, kLargestFigure)); }

// The chance that `draws` distinct picks among `all` avoid `some` of them.
double chance_of_none(double all, double some, std::int64_t draws) {
  double chance = 1;
  for (std::int64_t i = 0; i < draws && chance > 0; ++i) {
    chance *= all - real(i) > some ? 1 - some / (all - real(i)) : 0;
  }
  return chance;
}

double log_choose(std::int64_t n, std::int64_t k) {
  double sum = 0;
  for (std::int64_t i = 0; i < k; ++i) sum += std::log(real(n - i) / real(i + 1));
  return sum;
}

// The chance that a token chooses any of a rank's experts, which lie in `touched` groups.
double chance_of_any(const Routing& routing, std::int64_t experts, std::int64_t held,
                     std::int64_t touched) {
  const std::int64_t groups = routing.groups;
  const std::int64_t chosen = routing.chosen_groups;
  const std::int64_t top_k = std::clamp<std::int64_t>(routing.top_k, 1, experts);
  if (touched == 0) return 1 - chance_of_none(real(experts), real(held), top_k);
  double none = 0;
  for (std::int64_t hit = std::max<std::int64_t>(0, chosen + touched - groups);
       hit <= std::min(touched, chosen); ++hit) {
    const double likelihood =
        std::exp(log_choose(touched, hit) + log_choose(groups - touched, chosen - hit) -
                 log_choose(groups, chosen));
    none += likelihood * chance_of_none(real(experts / groups * chosen),
                                        real(held * hit) / real(touched), top_k);
  }
  return 1 - none;
}

// For each rank, the rows that it is sent for one token of any rank.
std::vector<double> rows_by_rank(const SizedBlock& sized, const Owners& owners, std::int64_t ep) {
  const Routing& routing = sized.block.routing;
  const std::int64_t experts = std::ssize(owners);
  const bool is_grouped = routing.chosen_groups > 0 && routing.chosen_groups < routing.groups &&
                          experts % routing.groups == 0;
  std::vector<std::int64_t> held(ep);
  std::vector<std::int64_t> touched(ep);
  std::vector<std::int64_t> last_group(ep, -1);
  for (std::int64_t e = 0; e < experts; ++e) {
    ++held[owners[e]];
    const std::int64_t group = is_grouped ? e / (experts / routing.groups) : -1;
    if (std::exchange(last_group[owners[e]], group) != group) ++touched[owners[e]];
  }
  std::vector<double> rows(ep);
  for (std::int64_t rank = 0; rank < ep; ++rank) {
    if (rank > 0 && held[rank] == held[rank - 1] && touched[rank] == touched[rank - 1]) {
      rows[rank] = rows[rank - 1];
    } else if (sized.block.form == RegionKind::kRouted) {
      // A token travels once to a rank, however many of its experts it chose.
      rows[rank] = held[rank] == 0 ? 0 : chance_of_any(routing, experts, held[rank], touched[rank]);
    } else if (sized.block.form == RegionKind::kDense) {
      rows[rank] = real(held[rank]);
    } else {
      rows[rank] =
          real(std::max<std::int64_t>(routing.top_k, 1)) * real(held[rank]) / real(experts);
    }
  }
  return rows;
}

// Over the whole world, the share of pairs of ranks in one expert group that are on two nodes.
double share_of_pairs_apart(const ParallelDims& dims, std::int64_t per_node) {
  if (dims.ep == 1) return 0;
  double together = 0;
  for (std::int64_t rank = 0; rank < dims.world_size();) {
    const std::int64_t end =
        std::min((rank / dims.ep + 1) * dims.ep, (rank / per_node + 1) * per_node);
    together += real(end - rank) * real(end - rank - 1);
    rank = end;
  }
  return 1 - together / (real(dims.world_size()) * real(dims.ep - 1));
}

struct Traffic {
  double sent = 0;
  double off_node = 0;
};

// One pass around a ring of `size` ranks that lie `stride` apart: half of an all-reduce.
Traffic ring_pass(double bytes, std::int64_t size, std::int64_t stride, std::int64_t per_node) {
  const double sent = bytes * real(size - 1) / real(size);
  return {sent,
          size * stride <= per_node ? 0 : sent * std::min(1.0, real(stride) / real(per_node))};
}

struct Stage {
  std::int64_t dense = 0;
  std::vector<std::int64_t> experts;  // By rank.
  double buffers = 0;
};

}  // namespace

Costs estimate_costs(const ModelSizes& model, const ParallelDims& dims, const Workload& workload,
                     const std::vector<Owners>& owners) {
  const std::int64_t layers = std::ssize(model.dense_bytes_by_layer);
  std::vector<Stage> stages(dims.pp, {0, std::vector<std::int64_t>(dims.ep)});
  const auto stage_of = [&](std::int64_t layer) -> Stage& {
    return stages[layer * dims.pp / layers];
  };
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    stage_of(layer).dense += model.dense_bytes_by_layer[layer];
  }

  double exchanged = 0;
  double expert_bytes = 0;
  for (std::size_t i = 0; i < model.blocks.size(); ++i) {
    const SizedBlock& sized = model.blocks[i];
    if (sized.runs.empty()) continue;
    Stage& stage = stage_of(sized.layer);
    for (std::size_t e = 0; e < owners[i].size(); ++e) {
      stage.experts[owners[i][e]] += sized.expert_bytes[e];
      expert_bytes += real(sized.expert_bytes[e]);
    }
    // A routed row carries all of its token's choices and their weights.
    const double choices =
        sized.block.form == RegionKind::kRouted ? real(sized.block.routing.top_k) : 0;
    const double row = real(sized.width_out + sized.width_back) * real(model.element_bytes) +
                       choices * std::min(kRoutingWeightBytes, real(model.element_bytes));
    const double forward = row + choices * kIndexBytes;
    const std::vector<double> rows = rows_by_rank(sized, owners[i], dims.ep);
    const double leaving = real(workload.tokens) * real(dims.ep - 1) / real(dims.ep);
    const double mean = leaving * std::accumulate(rows.begin(), rows.end(), 0.0);
    exchanged += mean * (forward + (workload.inference ? 0 : row));
    const double busiest = leaving * real(dims.ep) * std::ranges::max(rows);
    stage.buffers = std::max(stage.buffers, (mean + busiest) * forward);
  }

  Costs costs;
  costs.ep = dims.ep;
  const std::int64_t data = dims.dp * dims.cp;
  const std::int64_t shards = dims.tp * (workload.shard_dense ? data : 1);
  const std::int64_t copies = workload.inference ? 1 : 2 + kAdamMoments;
  double dense_bytes = 0;
  for (Stage& stage : stages) {
    dense_bytes += real(stage.dense);
    for (std::int64_t& bytes : stage.experts) bytes += (stage.dense + shards - 1) / shards;
    const std::int64_t weights = std::ranges::max(stage.experts);
    if (weights * copies + whole(stage.buffers) <= costs.memory()) continue;
    costs.weights = weights;
    costs.gradients = workload.inference ? 0 : weights;
    costs.optimizer = workload.inference ? 0 : kAdamMoments * weights;
    costs.buffers = whole(stage.buffers);
    costs.weights_by_rank = stage.experts;
  }
  if (workload.memory) costs.fits = costs.memory() <= *workload.memory;

  // An all-reduce is two passes. Sharded weights are gathered for each direction instead.
  const double expert_passes = workload.inference ? 0 : 2;
  const double dense_passes = expert_passes + (workload.shard_dense ? 1 : 0);
  const Traffic dense = ring_pass(dense_passes * dense_bytes / real(dims.pp * dims.tp), data,
                                  dims.tp, workload.gpus_per_node);
  const Traffic experts = ring_pass(expert_passes * expert_bytes / real(dims.pp * dims.ep),
                                    dims.stage_size() / dims.ep, dims.ep, workload.gpus_per_node);
  exchanged /= real(dims.pp);
  costs.exchange_sent = whole(exchanged);
  costs.sync_sent = whole(dense.sent + experts.sent);
  costs.off_node = whole(exchanged * share_of_pairs_apart(dims, workload.gpus_per_node) +
                         dense.off_node + experts.off_node);
  return costs;
}

}  // namespace epweave
