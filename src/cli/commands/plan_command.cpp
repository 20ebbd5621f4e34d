#include <re2/re2.h>

#include "cli/commands/command.h"
#include "cli/io/console.h"
#include "cli/io/disk.h"
#include "cli/io/output_files.h"
#include "cli/io/paths.h"
#include "cli/output/message.h"
#include "cli/planning/input_files.h"
#include "cli/planning/installed_package.h"
#include "cli/planning/model_folder.h"
#include "contract/error.h"
#include "plan/plan_json.h"
#include "plan/report.h"
#include "text/strings.h"

namespace epweave {
namespace {

constexpr std::int64_t kMostTokens = std::uint64_t{1} << 32U;

struct PlanFlags {
  ParallelSettings parallel;
  ModelInputs model;
  std::string loads;
  std::string output;
  bool json = false;
};

// A model in a cache lies outside the user's project, whose settings then count.
ParallelSettings with_settings(ParallelSettings flags, const std::string& folder,
                               Projects& projects) {
  for (const std::string& place : {folder, std::string(".")}) {
    const Project& project =
        usable(*projects.scope_of_folder(as_folder(absolute_path(place))).project);
    if (!project.settings.parallel) continue;
    flags.fill_from(*project.settings.parallel);
    break;
  }
  return flags;
}

Workload workload_of(const ParallelSettings& parallel) {
  Workload workload;
  workload.tokens = parallel.tokens.value_or(workload.tokens);
  workload.gpus_per_node = parallel.gpus_per_node.value_or(workload.gpus_per_node);
  workload.inference = parallel.inference;
  workload.shard_dense = parallel.shard_dense;
  workload.shard_experts = parallel.shard_experts;
  workload.accumulate = parallel.accumulate;
  workload.mixed = parallel.precision == "mixed";
  workload.recompute = parallel.recompute == "full";
  if (!parallel.optimizer.empty()) workload.optimizer = parallel.optimizer;
  workload.lora_rank = parallel.lora_rank.value_or(0);
  workload.reference_model = parallel.reference_model;
  workload.sequence_length = parallel.sequence_length;
  workload.cached_tokens = parallel.cached_tokens;
  for (const auto& [flag, count] : {std::pair("--tokens", parallel.tokens),
                                    {"--sequence-length", parallel.sequence_length},
                                    {"--cached-tokens", parallel.cached_tokens},
                                    {"--lora-rank", parallel.lora_rank}}) {
    if (count && (*count < 1 || *count > kMostTokens)) {
      throw UsageError(concat(flag, " must be from 1 to ", kMostTokens));
    }
  }
  if (workload.gpus_per_node < 1 || workload.gpus_per_node > kMostRanks) {
    throw UsageError(concat("--gpus-per-node must be from 1 to ", kMostRanks));
  }
  if (!parallel.memory.empty()) {
    workload.memory = parse_bytes(parallel.memory);
    if (!workload.memory) {
      throw UsageError(concat("--memory takes a size, such as 80GiB, not `", parallel.memory, '`'));
    }
  }
  return workload;
}

// Empty to leave it to the model.
std::string dtype_of_weights(const ParallelSettings& parallel) {
  if (parallel.precision.empty()) return parallel.dtype;
  std::string dtype = parallel.precision == "bf16" ? "bfloat16" : "float32";
  if (!parallel.dtype.empty() && parallel.dtype != dtype) {
    throw UsageError(concat("with --precision ", parallel.precision, " the weights are ", dtype,
                            ", so leave out --dtype ", parallel.dtype));
  }
  return dtype;
}

std::string model_folder(const std::vector<std::string>& operands) {
  if (operands.size() != 1) throw UsageError("name one MODEL_DIR, the folder that has config.json");
  if (kind_of(operands[0]) == FileKind::kFolder) return as_folder(operands[0]);
  const std::string& name = operands[0];
  static const RE2 hub_name(R"(\w[\w.-]*/\w[\w.-]*)");
  if (!RE2::FullMatch(name, hub_name))
    throw Error(codes::kMissingPath, "there is no such folder", name);
  if (const std::string config = cached_config(name); !config.empty()) {
    return std::string(folder_of(config));
  }
  throw Error(
      codes::kMissingPath,
      concat(
          "there is no such folder, and python3's huggingface_hub has no such model in its cache; ",
          "for a model on the Hub, run `hf download ", name, " config.json` first"),
      name);
}

int run_plan(PlanFlags flags, const std::vector<std::string>& operands) {
  flags.model.folder = model_folder(operands);
  if (!flags.output.empty()) check_output_name(flags.output);
  Projects projects;
  const ParallelSettings parallel = with_settings(flags.parallel, flags.model.folder, projects);
  const LayoutRequest& layout = parallel.layout;
  if (!layout.world_size && !layout.ep && !layout.dp) {
    throw UsageError("say how many ranks there are, with --world-size, --ep or --dp");
  }
  Workload workload = workload_of(parallel);
  resolve_layout(layout);  // Before the slower work.

  flags.model.dtype = dtype_of_weights(parallel);
  flags.model.expert_format = parallel.quantize_experts;
  const LoadedModel model = load_model(flags.model, projects);
  for (const Message& warning : model.warnings) print_message(warning.path, warning.finding);
  workload.expert_format = model.expert_format;
  workload.eager_attention =
      parallel.attention.empty() ? model.has_only_eager_attention : parallel.attention == "eager";
  if (!model.has_source) {
    if (flags.json || !flags.output.empty() || !flags.loads.empty()) {
      throw Error(codes::kNoSource,
                  "a plan names the model's modules, and its source was not found", operands[0]);
    }
    print_message(operands[0],
                  {Severity::kWarning,
                   codes::kNoSource,
                   {},
                   {},
                   "the model's source was not found, so every figure is an estimate"});
  }

  const Planning planning = about_file(flags.loads, [&] {
    std::optional<Loads> loads;
    if (!flags.loads.empty()) loads = parse_loads(read_input_file(flags.loads, codes::kBadLoads));
    return make_plan(model.sizes, layout, workload, loads);
  });
  if (!flags.json) Console(stdout).write(planning_text(planning, model.sizes, model.has_source));
  if (flags.json && planning.needs_sharding) {
    print_message(
        "", {Severity::kWarning, codes::kDoesNotFit, {}, {}, concat("the model ", kOnlySharded)});
  }
  if (planning.ranking[0].fits == false) {
    print_message("", {layout.ep ? Severity::kWarning : Severity::kError,
                       codes::kDoesNotFit,
                       {},
                       {},
                       concat(layout.ep ? "" : "nothing fits: even ", shortfall_text(planning))});
    if (!layout.ep) return kExitError;
  }
  if (flags.json || !flags.output.empty()) {
    const std::string document = planning_json(planning);
    if (!flags.output.empty()) write_output(flags.output, document);
    if (flags.json) Console(stdout).write(document);
  }
  return kExitDone;
}

}  // namespace

Command plan_command() {
  const auto flags = std::make_shared<PlanFlags>();
  ParallelSettings& parallel = flags->parallel;
  LayoutRequest& layout = parallel.layout;
  Command command;
  command.name = "plan";
  command.operands = "MODEL_DIR";
  command.summary = "Choose a parallel layout for a model, and write it as a plan";
  command.details =
      "Reads config.json, the model's source and any safetensors headers. It runs none of the\n"
      "model's code and loads no weights. MODEL_DIR may also be the name of a model in the Hub's\n"
      "local cache. The options from --world-size to --shard-experts may also be set under\n"
      "[tool.epweave.parallel].\n\nExit code: 0 done, 2 error.";
  command.options = {
      {"--source", &flags->model.source,
       "The model's file or folder, or another transformers package", "PATH"},
      {"--class", &flags->model.class_name,
       "The model's class, if not the config's `architectures`", "NAME"},
      {"--records", &flags->model.records, "Go by what `python -m epweave record` saw", "FILE"},
      {"--world-size", &layout.world_size, "The number of ranks: pp x dp x cp x tp", "N"},
      {"--ep", &layout.ep, "Ranks that share one copy of the experts; chosen if left out", "N"},
      {"--tp", &layout.tp, "Tensor-parallel size (1, or the least that fits)", "N"},
      {"--cp", &layout.cp, "Context-parallel size (1)", "N"},
      {"--pp", &layout.pp, "Pipeline stages (1, or the least that fit)", "N"},
      {"--dp", &layout.dp, "Data-parallel size; derived if left out", "N"},
      {"--sequence-parallel", &layout.sequence_parallel,
       "Tensor-parallel ranks hold different tokens"},
      {"--loss-parallel", &layout.loss_parallel, "The logits stay sharded for the loss"},
      {"--memory", &parallel.memory, "The memory of one rank, such as 80GiB", "SIZE"},
      {"--gpus-per-node", &parallel.gpus_per_node, "Ranks on one node (8)", "N"},
      {"--tokens", &parallel.tokens, "Tokens that one rank dispatches in a forward pass (4096)",
       "N"},
      {"--sequence-length", &parallel.sequence_length, "For eager attention (all the tokens)", "N"},
      {"--cached-tokens", &parallel.cached_tokens, "Tokens in one rank's KV cache (--tokens)", "N"},
      {"--dtype", &parallel.dtype, "The weights' dtype, if not the model's", "NAME",
       planning_choices("dtype")},
      {"--precision", &parallel.precision, "In place of --dtype; mixed has float32 weights", "NAME",
       planning_choices("precision")},
      {"--recompute", &parallel.recompute, "Activation checkpointing (none)", "HOW",
       planning_choices("recompute")},
      {"--optimizer", &parallel.optimizer, "The optimizer (adamw)", "NAME",
       planning_choices("optimizer")},
      {"--lora-rank", &parallel.lora_rank,
       "Train only adapters, on the experts and all linear layers", "R"},
      {"--quantize-experts", &parallel.quantize_experts,
       "Experts are frozen and quantised (auto: as the checkpoint is, or nf4)", "[FORMAT]",
       planning_choices("quantize_experts"), "auto"},
      {"--reference-model", &parallel.reference_model,
       "There is also a frozen copy, as in DPO and GRPO"},
      {"--attention", &parallel.attention, "The kind of kernel (fused, if the model has it)",
       "KIND", planning_choices("attention")},
      {"--accumulate", &parallel.accumulate, "Gradients are accumulated over several passes"},
      {"--inference", &parallel.inference, "Plan for inference and not for training"},
      {"--shard-dense", &parallel.shard_dense, "Dense weights are sharded, as by FSDP2"},
      {"--shard-experts", &parallel.shard_experts, "Experts are sharded over their replicas"},
      {"--loads", &flags->loads, "Place experts to balance these measured loads", "FILE"},
      {"--json", &flags->json, "Print the plan and not the table"},
      {"-o,--output", &flags->output, "Write the plan", "FILE"},
  };
  command.run = [flags](const std::vector<std::string>& operands) {
    return run_plan(*flags, operands);
  };
  return command;
}

}  // namespace epweave
