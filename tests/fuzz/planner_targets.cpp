// Whatever the planner accepts gives a plan that can be read again, and balancing does no harm.

#include <algorithm>

#include "cli/planning/model_folder.h"
#include "contract/error.h"
#include "engine/rewriter.h"
#include "plan/checkpoint.h"
#include "plan/plan_json.h"
#include "plan/report.h"
#include "target.h"
#include "trace/traced_tree.h"

namespace epweave::fuzz {
namespace {

constexpr std::string_view kConfig = R"({"dim": 16, "n_experts": 4, "top_k": 2, "n_layers": 2})";

const ModelKeys& keys() {
  static const ModelKeys built = builtin_keys();
  return built;
}

void require_readable(const Plan& plan) {
  try {
    const std::string text = plan_json(plan);
    require(plan_json(parse_plan(text)) == text);
  } catch (const Error&) {
    require(false);
  }
}

void plan_for(const ModelTree& tree) {
  const ModelSizes sizes = size_model(tree, 2);
  Workload workload;
  workload.memory = 1U << 28U;
  workload.eager_attention = true;
  LayoutRequest layout;
  layout.world_size = 6;
  const Planning planning = make_plan(sizes, layout, workload, {});
  require(planning.ranking[0].peak() >= 0);
  static_cast<void>(planning_text(planning, sizes, true) + planning_json(planning));
  require_readable(planning.plan);
}

const Target kConfigs("config", [](std::string_view text) {
  const JsonField config = parse_json(text, codes::kBadConfig);
  keys().check(config);
  plan_for(estimate_model(config, keys()));
});

const Target kConstructors("constructors", [](std::string_view text) {
  static const Rewriter rewriter;
  SourceOutcome outcome = rewriter.rewrite(text, {.preview = true});
  if (outcome.failed()) return;
  const SourceFile file{"/model.py", std::string(text), std::move(outcome.blocks),
                        std::move(outcome.findings)};
  const auto loader = [&](const std::string& path) { return path == file.path ? &file : nullptr; };
  plan_for(trace_model(parse_json(kConfig, codes::kBadConfig), {loader, {file.path}, {}}, keys()));
});

const Target kPlans("plan", [](std::string_view text) { require_readable(parse_plan(text)); });

const Target kHeaders("header", [](std::string_view text) {
  ModelTree tree;
  tree.weights = {{"embed.weight", {4, 4}}};
  tree.gaps = {{"head", {}}};
  const std::vector<StoredTensor> tensors = parse_safetensors_header(text);
  if (!is_quantised(tensors)) apply_checkpoint(tensors, tree);
});

void balance(const BalanceRequest::Block& block, std::int64_t ranks) {
  Owners owners = balanced_owners(block.owners, block.runs, ranks, block.loads, 0);
  require(imbalance(owners, ranks, block.loads) <=
          imbalance(block.owners, ranks, block.loads) * (1 + 1e-9));
  require(std::ranges::is_permutation(owners, block.owners));
}

const Target kLoads("loads", [](std::string_view text) {
  if (text.find("epweave-loads") == std::string_view::npos) {
    const BalanceRequest request = parse_balance_request(text);
    for (const auto& [name, block] : request.blocks) balance(block, request.ranks);
    static_cast<void>(balanced_json(request));
    return;
  }
  for (const auto& [name, loads] : parse_loads(text)) {
    const std::vector<std::int64_t> runs{std::ssize(loads)};
    balance({loads, even_owners(runs, 3), runs}, 3);
  }
});

}  // namespace
}  // namespace epweave::fuzz
