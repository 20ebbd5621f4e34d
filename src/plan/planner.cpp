#include "plan/planner.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "contract/error.h"
#include "text/strings.h"

namespace epweave {
namespace {

// A plan lists every expert and every rank of each block, and must stay small enough to be read.
constexpr std::int64_t kMostListed = 1'000'000;
constexpr std::int64_t kListedBesides = 100;
// The search over tp and pp looks at no more experts and ranks than this, in all.
constexpr std::int64_t kMostSearched = 50'000'000;

using Placements = std::vector<BlockPlacement>;

std::int64_t listed(const ModelSizes& model, std::int64_t ep) {
  std::int64_t count = 0;
  for (const SizedBlock& sized : model.blocks) {
    count += std::ssize(sized.expert_bytes) + ep + kListedBesides;
  }
  return count;
}

Placements even_placement(const ModelSizes& model, std::int64_t ep) {
  Placements placements;
  placements.reserve(model.blocks.size());
  for (const SizedBlock& sized : model.blocks) placements.push_back({even_owners(sized.runs, ep)});
  return placements;
}

// What fits comes first, by its traffic. Where that is not known or nothing fits, by its peak.
auto rank_of(const Costs& costs) {
  const bool fits = costs.fits.value_or(false);
  return std::tuple(!fits, fits ? costs.off_node : costs.peak(), costs.sent(), costs.dims.ep,
                    costs.dims.tp);
}

void check_against_model(const ModelSizes& model, const ParallelDims& dims) {
  if (const std::int64_t layers = std::ssize(model.layers); dims.pp > layers) {
    throw Error(codes::kImpossibleLayout, concat("pp is ", dims.pp, ", but the model has only ",
                                                 layers, " layers to share among the stages"));
  }
  const Dimensions& own = model.dimensions;
  // Ranks may each hold a copy of a key-value head, but not a part of one.
  const bool splits_a_head =
      own.key_value_heads % dims.tp != 0 && dims.tp % own.key_value_heads != 0;
  if (own.heads % dims.tp != 0 || splits_a_head) {
    const std::int64_t common = std::gcd(own.heads, own.key_value_heads);
    throw Error(codes::kImpossibleLayout,
                concat("tp is ", dims.tp, ", which does not divide the model's ", own.heads,
                       " attention heads and ", own.key_value_heads,
                       " key-value heads; these do: ", join(divisors_of(common), ", ")));
  }
  if (listed(model, dims.ep) > kMostListed) {
    throw Error(codes::kImpossibleLayout,
                concat("the plan would list more than ", kMostListed,
                       " experts and ranks over all blocks, which is the limit"));
  }
}

class Search {
 public:
  Search(const ModelSizes& model, const LayoutRequest& request, Workload workload)
      : model_(model), request_(request), workload_(std::move(workload)) {}

  // A row for each possible `ep`, the best first.
  std::vector<Costs> rows(const std::vector<ParallelDims>& layouts, const Workload& workload,
                          std::int64_t experts) {
    std::vector<Costs> found;
    for (ParallelDims dims : layouts) {
      for (const std::int64_t ep : divisors_of(dims.stage_size())) {
        if ((request_.ep && ep != *request_.ep) || listed(model_, ep) > kMostListed) continue;
        dims.ep = ep;
        found.push_back(estimate_costs(model_, dims, workload, even_placement(model_, ep)));
        work_ += listed(model_, ep) + dims.world_size() / std::min(ep, workload_.gpus_per_node);
        if (ep >= experts) break;  // More ranks would only stand idle.
      }
    }
    std::ranges::sort(found, {}, rank_of);
    return found;
  }

  // Sharding comes first, since the trainers can run it. Tensor and pipeline parallelism also cost
  // time that is not counted, so the least that fits is best.
  void widen(Planning& planning) {
    Workload sharded = workload_;
    sharded.shard_dense = sharded.shard_experts = true;
    const bool may_shard =
        !workload_.inference && !(workload_.shard_dense && workload_.shard_experts);
    const auto fits_sharded = [&](const std::vector<ParallelDims>& layouts) {
      planning.needs_sharding = may_shard && adopt(layouts, sharded, planning);
      return planning.needs_sharding;
    };
    if (fits_sharded({planning.plan.dims})) return;
    for (const auto& [product, layouts] : wider_layouts(planning.plan.dims)) {
      if (work_ > kMostSearched) break;
      planning.is_searched = adopt(layouts, workload_, planning) || fits_sharded(layouts);
      if (planning.is_searched) return;
    }
  }

 private:
  // Takes these rows for the plan's if one of them fits.
  bool adopt(const std::vector<ParallelDims>& layouts, const Workload& workload,
             Planning& planning) {
    std::vector<Costs> found = rows(layouts, workload, planning.plan.experts);
    if (found.empty()) return false;
    if (found[0].fits == true) {
      planning.ranking = std::move(found);
      planning.workload = workload;
      planning.nearest.reset();
      return true;
    }
    if (!planning.nearest || found[0].peak() < planning.nearest->peak()) {
      planning.nearest = found[0];
    }
    return false;
  }

  // By tp x pp. They take their ranks from dp, and tp stays within a node.
  [[nodiscard]] std::map<std::int64_t, std::vector<ParallelDims>> wider_layouts(
      const ParallelDims& given) const {
    std::map<std::int64_t, std::vector<ParallelDims>> layouts;
    if (!request_.world_size || request_.dp) return layouts;
    const std::int64_t heads = std::gcd(model_.dimensions.heads, model_.dimensions.key_value_heads);
    const bool may_split = !request_.tp && heads > 0;
    for (const std::int64_t tp : divisors_of(may_split ? std::gcd(given.dp, heads) : 1)) {
      for (const std::int64_t pp : divisors_of(request_.pp ? 1 : given.dp / tp)) {
        if (tp * pp == 1 || tp > workload_.gpus_per_node || pp > std::ssize(model_.layers))
          continue;
        ParallelDims dims = given;
        dims.tp *= tp;
        dims.pp *= pp;
        dims.dp /= tp * pp;
        layouts[tp * pp].push_back(dims);
      }
    }
    return layouts;
  }

  const ModelSizes& model_;
  const LayoutRequest& request_;
  Workload workload_;
  std::int64_t work_ = 0;
};

Balance balance(const ModelSizes& model, const Loads& loads, std::int64_t ep,
                Placements& placements) {
  if (loads.empty()) throw Error(codes::kBadLoads, "the file has no block's loads");
  std::map<std::string_view, std::size_t> numbers;
  for (std::size_t i = 0; i < model.blocks.size(); ++i)
    numbers.emplace(model.blocks[i].block.fqn, i);
  Balance sum{0, 0, 0};
  for (const auto& [name, rows] : loads) {
    const auto number = numbers.find(name);
    if (number == numbers.end()) {
      throw Error(codes::kBadLoads, concat("the model has no block `", name, "`; its first is `",
                                           model.blocks[0].block.fqn, '`'));
    }
    auto& [own, after] = placements[number->second];
    if (rows.size() != own.size() || own.empty()) {
      throw Error(codes::kBadLoads, concat('`', name, "` has ", own.size(),
                                           " experts, but there are ", rows.size(), " loads"));
    }
    sum.before += imbalance(own, ep, rows);
    own = balanced_owners(own, model.blocks[number->second].runs, ep, rows, 0);
    after = imbalance(own, ep, rows);
    sum.after += after;
  }
  const auto count = static_cast<double>(loads.size());
  return {sum.before / count, sum.after / count, loads.size()};
}

// Hidden states are (batch, sequence, width). Tokens that tensor parallelism replicates are split
// before the exchange and gathered after it.
auto placements_for(const ParallelDims& dims) {
  std::map<std::string, std::string> inside{{"dp", "S(0)"}};
  if (dims.cp > 1) inside["cp"] = "S(1)";
  if (dims.tp > 1) inside["tp"] = "S(1)";
  std::map<std::string, std::string> outside = inside;
  if (dims.tp > 1 && !dims.sequence_parallel) outside["tp"] = "R";
  return decltype(PlannedBoundary::placements){
      {"in_src", outside}, {"in_dst", inside}, {"out_src", inside}, {"out_dst", outside}};
}

}  // namespace

Planning make_plan(const ModelSizes& model, const LayoutRequest& request, const Workload& workload,
                   const std::optional<Loads>& loads) {
  Planning planning{{}, workload, {}, {}, false, false, {}};
  Plan& plan = planning.plan;
  plan.dims = resolve_layout(request);
  check_against_model(model, plan.dims);
  for (const SizedBlock& sized : model.blocks) {
    plan.experts = std::max<std::int64_t>(plan.experts, std::ssize(sized.expert_bytes));
    plan.top_k = std::max(plan.top_k, sized.block.routing.top_k);
  }

  Search search(model, request, workload);
  planning.ranking = search.rows({plan.dims}, workload, plan.experts);
  if (planning.ranking[0].fits == false) search.widen(planning);
  plan.dims = planning.ranking[0].dims;

  Placements placements = even_placement(model, plan.dims.ep);
  if (loads) {
    planning.balance = balance(model, *loads, plan.dims.ep, placements);
    planning.ranking[0] = estimate_costs(model, plan.dims, planning.workload, placements);
  }
  for (std::size_t i = 0; i < model.blocks.size(); ++i) {
    const TreeBlock& block = model.blocks[i].block;
    plan.boundaries.push_back({.fqn = block.fqn,
                               .class_name = block.class_name,
                               .source_classes = block.source_classes,
                               .form = block.form,
                               .experts = block.experts,
                               .experts_by_rank = by_rank(placements[i].owners, plan.dims.ep),
                               .placements = placements_for(plan.dims)});
  }
  plan.hidden_size = model.hidden_size;
  plan.expert_parameters = model.expert_parameters;
  plan.total_parameters = model.total_parameters;
  plan.exact = model.exact;
  return planning;
}

}  // namespace epweave
