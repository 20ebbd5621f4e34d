#include "plan/planner.h"

#include <algorithm>
#include <tuple>

#include "contract/error.h"
#include "text/strings.h"

namespace epweave {
namespace {

std::vector<Owners> even_placement(const ModelSizes& model, std::int64_t ep) {
  std::vector<Owners> owners;
  owners.reserve(model.blocks.size());
  for (const SizedBlock& sized : model.blocks) owners.push_back(even_owners(sized.runs, ep));
  return owners;
}

// What fits comes first, by its traffic. Where that is not known or nothing fits, by memory.
auto rank_of(const Costs& costs) {
  const bool fits = costs.fits.value_or(false);
  return std::tuple(!fits, fits ? costs.off_node : costs.weights, costs.sent(), costs.ep);
}

Balance balance(const ModelSizes& model, const Loads& loads, std::int64_t ep,
                std::vector<Owners>& owners) {
  if (loads.empty()) throw Error(codes::kBadLoads, "the file has no block's loads");
  Balance sum{0, 0, 0};
  for (const auto& [name, rows] : loads) {
    const auto sized = std::ranges::find(
        model.blocks, name, [](const SizedBlock& candidate) { return candidate.block.fqn; });
    if (sized == model.blocks.end()) {
      throw Error(codes::kBadLoads, concat("the model has no block `", name, "`; its first is `",
                                           model.blocks[0].block.fqn, '`'));
    }
    Owners& own = owners[sized - model.blocks.begin()];
    if (rows.size() != own.size() || own.empty()) {
      throw Error(codes::kBadLoads, concat('`', name, "` has ", own.size(),
                                           " experts, but there are ", rows.size(), " loads"));
    }
    sum.before += imbalance(own, ep, rows);
    own = balanced_owners(own, sized->runs, ep, rows, 0);
    sum.after += imbalance(own, ep, rows);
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
  Planning planning{{}, workload, {}, {}};
  Plan& plan = planning.plan;
  plan.dims = resolve_layout(request);
  if (const std::int64_t layers = std::ssize(model.dense_bytes_by_layer); plan.dims.pp > layers) {
    throw Error(codes::kImpossibleLayout,
                concat("pp is ", plan.dims.pp, ", but the model has only ", layers,
                       " layers to share among the stages"));
  }
  for (const SizedBlock& sized : model.blocks) {
    plan.experts = std::max(plan.experts, std::ssize(sized.expert_bytes));
    plan.top_k = std::max(plan.top_k, sized.block.routing.top_k);
  }

  for (ParallelDims dims = plan.dims; const std::int64_t ep : divisors_of(dims.stage_size())) {
    if (request.ep && ep != *request.ep) continue;
    dims.ep = ep;
    planning.ranking.push_back(estimate_costs(model, dims, workload, even_placement(model, ep)));
    if (ep >= plan.experts) break;  // More ranks would only stand idle.
  }
  std::ranges::sort(planning.ranking, {}, rank_of);
  plan.dims.ep = planning.ranking[0].ep;

  std::vector<Owners> owners = even_placement(model, plan.dims.ep);
  if (loads) {
    planning.balance = balance(model, *loads, plan.dims.ep, owners);
    planning.ranking[0] = estimate_costs(model, plan.dims, workload, owners);
  }
  for (std::size_t i = 0; i < model.blocks.size(); ++i) {
    const TreeBlock& block = model.blocks[i].block;
    plan.boundaries.push_back({.fqn = block.fqn,
                               .class_name = block.class_name,
                               .source_classes = block.source_classes,
                               .form = block.form,
                               .experts = block.experts,
                               .experts_by_rank = by_rank(owners[i], plan.dims.ep),
                               .placements = placements_for(plan.dims)});
  }
  plan.hidden_size = model.hidden_size;
  plan.expert_parameters = model.expert_parameters;
  plan.total_parameters = model.total_parameters;
  plan.exact = model.exact;
  return planning;
}

}  // namespace epweave
