#include "plan/costs.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace epweave {
namespace {

constexpr double kIndexBytes = 8;
constexpr double kRoutingWeightBytes = 4;
constexpr double kLargestFigure = 1e18;

double real(std::int64_t number) { return static_cast<double>(number); }

double log_factorial(double number) {
  return std::lgamma(number + 1);  // NOLINT(concurrency-mt-unsafe): nothing reads its sign
}

double log_choose(double n, double k) {
  return log_factorial(n) - log_factorial(k) - log_factorial(n - k);
}

// The chance that `draws` distinct picks among `all` avoid `some` of them.
double chance_of_none(double all, double some, std::int64_t draws) {
  if (some == 0) return 1;
  if (all - some <= real(draws - 1)) return 0;
  return std::exp(log_choose(all - some, real(draws)) - log_choose(all, real(draws)));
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
    const double likelihood = std::exp(log_choose(real(touched), real(hit)) +
                                       log_choose(real(groups - touched), real(chosen - hit)) -
                                       log_choose(real(groups), real(chosen)));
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

// Adds a block to its layer's share. Returns the bytes that the mean rank sends for it.
double add_block(const ModelSizes& model, const SizedBlock& sized, const BlockPlacement& placement,
                 std::int64_t ep, const Workload& workload, ExpertShare& share) {
  const double bytes = compute_bytes(model, workload);
  const std::int64_t top_k = std::max<std::int64_t>(sized.block.routing.top_k, 1);
  // A routed row carries all of its token's choices and their weights.
  const double choices =
      sized.block.form == RegionKind::kRouted ? real(sized.block.routing.top_k) : 0;
  const double row = (real(sized.width_out) + real(sized.width_back)) * bytes +
                     choices * std::min(kRoutingWeightBytes, bytes);
  const double forward = row + choices * kIndexBytes;
  const std::vector<double> rows = rows_by_rank(sized, placement.owners, ep);
  const double tokens = real(workload.tokens);
  const double sent = tokens * std::accumulate(rows.begin(), rows.end(), 0.0);
  const double received = tokens * real(ep) * std::ranges::max(rows);
  share.buffers = std::max(share.buffers, (sent + received) * forward / 2);

  std::vector<std::int64_t> held(ep);
  for (const std::int64_t owner : placement.owners) ++held[owner];
  const double most = real(std::ranges::max(held)) * real(ep);
  const double unevenness =
      std::max(most / real(std::ssize(placement.owners)), std::min(placement.imbalance, real(ep)));
  const double served = sized.block.form == RegionKind::kDense ? most : unevenness * real(top_k);
  add_activations(model, sized, workload, tokens * served, share);

  const double passes = workload.inference ? forward : (workload.recompute ? 2 : 1) * forward + row;
  return sent * real(ep - 1) / real(ep) * passes;
}

// `shares` gets the weights of the stage's fullest rank. Returns those of each rank.
std::vector<double> share_weights(const ModelSizes& model, const std::vector<std::size_t>& blocks,
                                  const std::vector<BlockPlacement>& placements, std::int64_t ep,
                                  std::vector<ExpertShare>& shares) {
  std::vector<double> by_rank(ep);
  for (const std::size_t i : blocks) {
    for (std::size_t e = 0; const std::int64_t owner : placements[i].owners) {
      by_rank[owner] += real(model.blocks[i].expert_bytes[e++]);
    }
  }
  const std::int64_t fullest = std::ranges::max_element(by_rank) - by_rank.begin();
  for (const std::size_t i : blocks) {
    const SizedBlock& sized = model.blocks[i];
    for (std::size_t e = 0; e < sized.expert_bytes.size(); ++e) {
      if (placements[i].owners[e] != fullest || sized.expert_bytes[e] == 0) continue;
      ExpertShare& share = shares[sized.layer];
      share.bytes += real(sized.expert_bytes[e]);
      share.adapted_width += sized.adapted_width;
    }
  }
  return by_rank;
}

// Gradients cross a ring twice to be averaged, or once if they stay sharded. Sharded weights are
// gathered for each direction.
double ring_bytes(const ModelSizes& model, const Workload& workload, const Holding& own,
                  bool is_sharded) {
  const double narrowing = compute_bytes(model, workload) / real(model.element_bytes);
  const double gathered = is_sharded ? own.plain * narrowing : 0;
  if (workload.inference) return gathered;
  return ((1 + own.copies) * gathered) + ((is_sharded ? 1 : 2) * own.trained);
}

Holding all_dense(const ModelSizes& model, const Workload& workload) {
  double bytes = real(model.bytes_before_layers + model.bytes_after_layers);
  double adapted_width = 0;
  for (const SizedLayer& layer : model.layers) {
    bytes += real(layer.dense_bytes);
    adapted_width += layer.widths.inputs + layer.widths.outputs;
  }
  return holding_of(model, workload, bytes, adapted_width, false);
}

}  // namespace

std::int64_t whole_bytes(double bytes) { return std::llround(std::min(bytes, kLargestFigure)); }

std::int64_t Costs::peak() const { return whole_bytes(memory.peak.total()); }

Costs estimate_costs(const ModelSizes& model, const ParallelDims& dims, const Workload& workload,
                     const std::vector<BlockPlacement>& placements) {
  std::vector<ExpertShare> shares(model.layers.size());
  std::vector<std::vector<std::size_t>> blocks_by_stage(dims.pp);
  double exchanged = 0;
  double expert_bytes = 0;
  double adapted_width = 0;
  for (std::size_t i = 0; i < model.blocks.size(); ++i) {
    const SizedBlock& sized = model.blocks[i];
    if (sized.runs.empty()) continue;
    blocks_by_stage[sized.layer * dims.pp / std::ssize(model.layers)].push_back(i);
    exchanged += add_block(model, sized, placements[i], dims.ep, workload, shares[sized.layer]);
    expert_bytes += std::accumulate(sized.expert_bytes.begin(), sized.expert_bytes.end(), 0.0);
    adapted_width += sized.adapted_width * real(sized.runs[0]);
  }
  const Holding all_experts = holding_of(model, workload, expert_bytes, adapted_width, true);

  Costs costs;
  costs.dims = dims;
  costs.is_sharded = workload.shard_dense;
  const std::int64_t replicas = dims.stage_size() / dims.ep;
  const double held_of_a_byte =
      all_experts.held(workload.shard_experts ? replicas : 1) / std::max(expert_bytes, 1.0);
  for (std::int64_t stage = 0; stage < dims.pp; ++stage) {
    const std::vector<double> experts =
        share_weights(model, blocks_by_stage[stage], placements, dims.ep, shares);
    const StageMemory memory = stage_memory(model, dims, workload, shares, stage);
    if (stage > 0 && memory.peak.total() <= costs.memory.peak.total()) continue;
    costs.memory = memory;
    costs.weights_by_rank.clear();
    for (const double most = std::ranges::max(experts); const double bytes : experts) {
      const double fewer = (most - bytes) * held_of_a_byte;
      costs.weights_by_rank.push_back(whole_bytes(memory.most.weights - fewer));
    }
  }
  if (workload.memory) costs.fits = costs.peak() <= *workload.memory;

  const Traffic dense =
      ring_pass(ring_bytes(model, workload, all_dense(model, workload), workload.shard_dense) /
                    real(dims.pp * dims.tp),
                dims.dp * dims.cp, dims.tp, workload.gpus_per_node);
  const Traffic experts = ring_pass(
      ring_bytes(model, workload, all_experts, workload.shard_experts) / real(dims.pp * dims.ep),
      replicas, dims.ep, workload.gpus_per_node);
  exchanged /= real(dims.pp);
  costs.exchange_sent = whole_bytes(exchanged);
  costs.sync_sent = whole_bytes(dense.sent + experts.sent);
  costs.off_node = whole_bytes(exchanged * share_of_pairs_apart(dims, workload.gpus_per_node) +
                               dense.off_node + experts.off_node);
  return costs;
}

}  // namespace epweave
