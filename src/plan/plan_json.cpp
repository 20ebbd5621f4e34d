#include "plan/plan_json.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "contract/json.h"

namespace epweave {
namespace {

// To four places, so that the file is the same wherever it is made.
double rounded(double ratio) { return std::round(ratio * 1e4) / 1e4; }

template <typename Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

Json boundary_json(const PlannedBoundary& boundary) {
  return {{"fqn", boundary.fqn},
          {"class", boundary.class_name},
          {"source_classes", boundary.source_classes},
          {"form", name_of(boundary.form)},
          {"experts", boundary.experts},
          {"experts_by_rank", boundary.experts_by_rank},
          {"placements", boundary.placements},
          {"skip_source_lowering", boundary.skip_source_lowering}};
}

Json plan_document(const Plan& plan) {
  const auto if_known = [](std::int64_t value) { return value > 0 ? Json(value) : Json(); };
  Json::array_t boundaries;
  for (const auto& boundary : plan.boundaries) boundaries.push_back(boundary_json(boundary));
  return {{"format", kPlanFormat},
          {"kind", kPlanKind},
          {"model",
           {{"experts", plan.experts},
            {"top_k", if_known(plan.top_k)},
            {"hidden_size", if_known(plan.hidden_size)}}},
          {"parallel_dims",
           {{"dp_size", plan.dims.dp},
            {"tp_size", plan.dims.tp},
            {"cp_size", plan.dims.cp},
            {"pp_size", plan.dims.pp},
            {"ep_size", plan.dims.ep},
            {"sequence_parallel", plan.dims.sequence_parallel},
            {"loss_parallel", plan.dims.loss_parallel}}},
          {"boundaries", std::move(boundaries)},
          {"parameters",
           {{"expert", plan.expert_parameters},
            {"total", plan.total_parameters},
            {"exact", plan.exact}}}};
}

Json costs_json(const Costs& costs) {
  const Memory& most = costs.memory.most;
  return {{"ep_size", costs.dims.ep},
          {"tp_size", costs.dims.tp},
          {"pp_size", costs.dims.pp},
          {"weights", whole_bytes(most.weights)},
          {"gradients", whole_bytes(most.gradients)},
          {"optimizer", whole_bytes(most.optimizer)},
          {"activations", whole_bytes(most.activations)},
          {"buffers", whole_bytes(most.buffers)},
          {"peak", costs.peak()},
          {"memory", costs.peak()},
          {"exchange_sent", costs.exchange_sent},
          {"sync_sent", costs.sync_sent},
          {"off_node", costs.off_node},
          {"fits", or_null(costs.fits)}};
}

}  // namespace

std::string plan_json(const Plan& plan) { return dump_json(plan_document(plan)); }

std::string planning_json(const Planning& planning) {
  const Workload& workload = planning.workload;
  Json::array_t ranking;
  for (const Costs& costs : planning.ranking) ranking.push_back(costs_json(costs));
  const Costs& own = planning.ranking[0];
  Json at_peak{{"moment", own.memory.peak.moment}};
  for (const auto& [name, bytes] : own.memory.peak.parts()) {
    at_peak[std::string(name)] = whole_bytes(bytes);
  }
  Json document = plan_document(planning.plan);
  document["prediction"] = {
      {"tokens", workload.tokens},
      {"gpus_per_node", workload.gpus_per_node},
      {"memory", or_null(workload.memory)},
      {"inference", workload.inference},
      {"shard_dense", workload.shard_dense},
      {"shard_experts", workload.shard_experts},
      {"mixed_precision", workload.mixed},
      {"recompute", workload.recompute ? "full" : "none"},
      {"optimizer", workload.optimizer},
      {"lora_rank", workload.lora_rank > 0 ? Json(workload.lora_rank) : Json()},
      {"quantize_experts", workload.expert_format.empty() ? Json() : Json(workload.expert_format)},
      {"reference_model", workload.reference_model},
      {"accumulate", workload.accumulate},
      {"attention", workload.eager_attention ? "eager" : "fused"},
      {"sequence_length", or_null(workload.sequence_length)},
      {"cached_tokens", or_null(workload.cached_tokens)},
      {"peak", own.peak()},
      {"at_peak", std::move(at_peak)},
      {"weights_by_rank", own.weights_by_rank},
      {"ranking", std::move(ranking)}};
  if (planning.balance) {
    document["imbalance"] = {{"before", rounded(planning.balance->before)},
                             {"after", rounded(planning.balance->after)}};
  }
  return dump_json(document);
}

std::string balanced_json(const BalanceRequest& request) {
  // Moving an expert of a running model costs more than the last of the balance is worth.
  constexpr double kSlack = 0.01;
  Json::object_t blocks;
  for (const auto& [name, block] : request.blocks) {
    const Owners owners =
        balanced_owners(block.owners, block.runs, request.ranks, block.loads, kSlack);
    blocks.emplace_back(
        name, Json{{"owners", owners},
                   {"before", rounded(imbalance(block.owners, request.ranks, block.loads))},
                   {"after", rounded(imbalance(owners, request.ranks, block.loads))},
                   {"moved", count_moved(block.owners, owners)}});
  }
  return dump_json({{"format", 1}, {"kind", "epweave-balanced"}, {"blocks", std::move(blocks)}});
}

}  // namespace epweave
