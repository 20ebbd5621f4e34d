#include "plan/plan.h"

#include <algorithm>
#include <set>

#include "contract/error.h"
#include "contract/json.h"
#include "text/strings.h"

namespace epweave {
namespace {

ParallelDims read_dims(const JsonField& field) {
  const auto size = [&](std::string_view key) { return field[key].integer(1, kMostRanks); };
  const ParallelDims dims{.dp = size("dp_size"),
                          .tp = size("tp_size"),
                          .cp = size("cp_size"),
                          .pp = size("pp_size"),
                          .ep = size("ep_size"),
                          .sequence_parallel = field["sequence_parallel"].boolean(),
                          .loss_parallel = field["loss_parallel"].boolean()};
  if (dims.stage_size() > kMostRanks / dims.pp) {
    field.reject(concat("describes more than ", kMostRanks, " ranks"));
  }
  if (dims.stage_size() % dims.ep != 0) {
    field["ep_size"].reject(concat("must divide dp x cp x tp, which is ", dims.stage_size()));
  }
  return dims;
}

ExpertsByRank read_experts(const JsonField& field, std::int64_t ep) {
  ExpertsByRank ranks;
  std::vector<std::int64_t> all;
  for (const JsonField& rank : field.items()) {
    ranks.emplace_back();
    for (const JsonField& expert : rank.items()) ranks.back().push_back(expert.integer());
    if (!std::ranges::is_sorted(ranks.back())) rank.reject("must be ascending");
    all.insert(all.end(), ranks.back().begin(), ranks.back().end());
  }
  if (std::ssize(ranks) != ep) {
    field.reject(concat("lists ", ranks.size(), " ranks, but ep_size is ", ep));
  }
  std::ranges::sort(all);
  for (std::int64_t expected = 0; const std::int64_t expert : all) {
    if (expert < expected) field.reject(concat("holds expert ", expert, " twice"));
    if (expert > expected) field.reject(concat("lacks expert ", expected));
    ++expected;
  }
  return ranks;
}

PlannedBoundary read_boundary(const JsonField& field, std::int64_t ep) {
  PlannedBoundary boundary;
  boundary.fqn = field["fqn"].string();
  boundary.class_name = field["class"].string();
  boundary.source_classes = field.has("source_classes") ? field["source_classes"].strings()
                                                        : std::vector{boundary.class_name};
  const auto form = region_kind_named(field["form"].string());
  if (!form) field["form"].reject("must be routed, sorted, dense, loop, gather, region or generic");
  boundary.form = *form;
  boundary.experts = field["experts"].strings();
  boundary.experts_by_rank = read_experts(field["experts_by_rank"], ep);
  if (field.has("placements")) {
    for (const auto& [role, axes] : field["placements"].members()) {
      if (axes.is_null()) continue;
      auto& read = boundary.placements[role];
      for (const auto& [axis, placement] : axes.members()) read[axis] = placement.string();
    }
  }
  boundary.skip_source_lowering =
      !field.has("skip_source_lowering") || field["skip_source_lowering"].boolean();
  return boundary;
}

}  // namespace

Plan parse_plan(std::string_view text) {
  const JsonField root = parse_json(text, codes::kBadPlan);
  root.expect_format(kPlanKind, kPlanFormat);
  Plan plan;
  const JsonField model = root["model"];
  plan.experts = model["experts"].integer(0, kMostExperts);
  if (model.has("top_k")) plan.top_k = model["top_k"].integer(1);
  if (model.has("hidden_size")) plan.hidden_size = model["hidden_size"].integer(1);
  plan.dims = read_dims(root["parallel_dims"]);
  std::set<std::string> names;
  for (const JsonField& field : root["boundaries"].items()) {
    plan.boundaries.push_back(read_boundary(field, plan.dims.ep));
    if (!names.insert(plan.boundaries.back().fqn).second) field["fqn"].reject("is listed twice");
  }
  const JsonField parameters = root["parameters"];
  plan.expert_parameters = parameters["expert"].integer();
  plan.total_parameters = parameters["total"].integer();
  plan.exact = !parameters.has("exact") || parameters["exact"].boolean();
  return plan;
}

}  // namespace epweave
