#include <charconv>
#include <cstdio>
#include <memory>
#include <sstream>

#include "cli/commands/command.h"
#include "cli/io/console.h"
#include "cli/io/descriptor.h"
#include "cli/io/disk.h"
#include "cli/output/message.h"
#include "cli/output/schedule_text.h"
#include "cli/planning/input_files.h"
#include "contract/error.h"
#include "contract/rule_file.h"
#include "schedule/builder.h"
#include "schedule/image.h"
#include "schedule/replay.h"
#include "text/suggest.h"

namespace epweave {
namespace {

using schedule::RuntimeConfig;

struct ScheduleRequest {
  std::string graph;
  std::string plan;
  std::string block;
  std::string owners;
  std::string output;
  std::optional<std::int64_t> rank;
  std::optional<std::int64_t> tp;
  std::optional<std::int64_t> ep;
  std::optional<std::int64_t> experts;
  std::optional<std::int64_t> top_k;
  std::optional<std::int64_t> sequence;
  std::optional<std::int64_t> workers;
  bool json = false;
  bool verify = false;

  [[nodiscard]] bool states_sizes() const {
    return tp || ep || experts || top_k || !owners.empty();
  }
};

// Gives an error `path` if the fault lies in that file.
auto reporting(const std::string& path, const auto& work) {
  try {
    return work();
  } catch (const Error& error) {
    if (!error.path().empty()) throw;
    const bool in_file = error.code() == codes::kBadGraph || error.code() == codes::kBadImage;
    throw Error(error.code(), error.what(), in_file ? path : "", error.location());
  }
}

std::string graph_text(const std::string& name) {
  constexpr std::string_view kFolder = "graphs/";
  std::vector<std::string> names;
  for (RuleFile& file : builtin_rule_files()) {
    if (!file.path.starts_with(kFolder)) continue;
    names.push_back(file.path.substr(kFolder.size(), file.path.rfind('.') - kFolder.size()));
    if (names.back() == name) return std::move(file.text);
  }
  if (name.empty()) throw UsageError("--graph is needed: a file, or one of " + join(names, ", "));
  if (kind_of(name) == FileKind::kMissing && name.find_first_of("./") == std::string::npos) {
    throw UsageError(concat("unknown graph `", name, "`; ", suggestion(name, names)));
  }
  return read_whole_file(name);
}

std::vector<std::int64_t> parse_owners(const std::string& list) {
  std::vector<std::int64_t> owners;
  std::istringstream words(list);
  for (std::string word; std::getline(words, word, ',');) {
    const char* end = word.data() + word.size();
    const auto parsed = std::from_chars(word.data(), end, owners.emplace_back());
    if (parsed.ec != std::errc() || parsed.ptr != end) {
      throw UsageError(concat("--owners takes ranks between commas, not `", word, '`'));
    }
  }
  return owners;
}

const PlannedBoundary& chosen_block(const Plan& plan, const ScheduleRequest& request) {
  if (plan.boundaries.empty()) {
    throw Error(codes::kNoBoundary, "the plan has no boundary", request.plan);
  }
  std::vector<std::string> names;
  for (const PlannedBoundary& boundary : plan.boundaries) {
    if (request.block.empty() || boundary.fqn == request.block) return boundary;
    names.push_back(boundary.fqn);
  }
  throw UsageError(
      concat("the plan has no block `", request.block, "`; ", suggestion(request.block, names)));
}

schedule::Topology planned_topology(const ScheduleRequest& request) {
  if (request.states_sizes()) {
    throw UsageError("--plan already gives --tp, --ep, --experts, --top-k and --owners");
  }
  const Plan plan = read_plan_file(request.plan);
  const ExpertsByRank& held = chosen_block(plan, request).experts_by_rank;
  schedule::Topology topology{.tp = plan.dims.tp, .ep = plan.dims.ep, .experts = 0};
  for (const auto& experts : held) topology.experts += std::ssize(experts);
  topology.top_k = plan.top_k > 0 ? plan.top_k : topology.experts;  // Unknown, so the worst.
  topology.owners.resize(static_cast<std::size_t>(topology.experts));
  for (std::size_t rank = 0; rank < held.size(); ++rank) {
    for (const std::int64_t expert : held[rank]) {
      topology.owners.at(static_cast<std::size_t>(expert)) = static_cast<std::int64_t>(rank);
    }
  }
  return topology;
}

schedule::Topology stated_topology(const ScheduleRequest& request) {
  if (!request.block.empty()) throw UsageError("--block needs --plan");
  if (!request.ep || !request.experts) throw UsageError("give --plan, or --ep and --experts");
  return {.tp = request.tp.value_or(1),
          .ep = *request.ep,
          .experts = *request.experts,
          .top_k = request.top_k.value_or(1),
          .owners = parse_owners(request.owners)};
}

// In place, so that a pipe or a device will do. An image that is cut short is rejected when read.
void write_image(const std::string& path, const std::string& image) {
  if (path == "-") return Console(stdout).write(image);
  std::FILE* file = std::fopen(path.c_str(), "wb");
  const bool written =
      file != nullptr && std::fwrite(image.data(), 1, image.size(), file) == image.size();
  if (file == nullptr || std::fclose(file) != 0 || !written) {
    const Code code{codes::kWriteFailed.id, codes::kWriteFailed.title,
                    "see that its folder exists, is writable and has room"};
    throw Error(code, system_failure(code, "cannot write the image").what(), path);
  }
}

void verify(const ScheduleRequest& request, const std::vector<RuntimeConfig>& ranks) {
  const schedule::Replayed totals = reporting("", [&] { return schedule::replay(ranks); });
  Console(request.json || request.output == "-" ? stderr : stdout)
      .write(concat("Verified ", ranks[0].graph, " on ", ranks.size(), " ranks: ", totals.tasks,
                    " tasks ran once, ", totals.counters,
                    " counters ended at their thresholds, and nothing deadlocked.\n"));
}

void show(const ScheduleRequest& request, const RuntimeConfig& config) {
  if (!request.output.empty()) write_image(request.output, schedule::encode_image(config));
  if (request.json) {
    Console(stdout).write(schedule_json(config));
  } else if (request.output.empty() && !request.verify) {
    Console(stdout).write(schedule_summary(config));
  }
}

void compile(const ScheduleRequest& request) {
  const std::string text = graph_text(request.graph);
  schedule::Topology topology =
      request.plan.empty() ? stated_topology(request) : planned_topology(request);
  topology.sequence = request.sequence.value_or(topology.sequence);
  topology.matrix_workers = request.workers.value_or(topology.matrix_workers);
  reporting(request.graph, [&] {
    const schedule::Builder builder(schedule::parse_graph(text), topology);
    for (const std::string& warning : builder.warnings()) {
      print_message(request.graph, {Severity::kWarning, codes::kSplitLost, {}, {}, warning});
    }
    const RuntimeConfig config = builder.build(request.rank.value_or(0));
    if (request.verify) verify(request, builder.build_all());
    show(request, config);
  });
}

void inspect(const ScheduleRequest& request, const std::vector<std::string>& paths) {
  if (request.states_sizes() || request.rank || request.sequence || request.workers ||
      !(request.graph + request.plan + request.block + request.output).empty()) {
    throw UsageError("images are read as they are, so only --json and --verify go with them");
  }
  std::vector<RuntimeConfig> configs;
  configs.reserve(paths.size());
  for (const std::string& path : paths) {
    configs.push_back(
        reporting(path, [&] { return schedule::decode_image(read_whole_file(path)); }));
  }
  std::ranges::stable_sort(configs, {}, &RuntimeConfig::rank);
  if (request.verify) verify(request, configs);
  for (const RuntimeConfig& config : configs) show(request, config);
}

}  // namespace

Command schedule_command() {
  const auto request = std::make_shared<ScheduleRequest>();
  Command command;
  command.name = "schedule";
  command.operands = "[IMAGE...]";
  command.summary = "Compile the order in which one rank moves and computes";
  command.details =
      "Give --graph, and either --plan or the sizes. Given images, it reads those instead.";
  command.options = {
      {"--graph", &request->graph,
       "fused-forward, fused-backward, expert-forward, expert-backward, or a file", "GRAPH"},
      {"--rank", &request->rank, "The rank within the expert group (default 0)", "N"},
      {"--plan", &request->plan, "Take the sizes and the placement from a plan", "FILE"},
      {"--block", &request->block, "Which of the plan's blocks (default: the first)", "NAME"},
      {"--tp", &request->tp, "Ranks that share one sequence (default 1)", "N"},
      {"--ep", &request->ep, "Ranks in the expert group", "N"},
      {"--experts", &request->experts, "Experts in the block", "N"},
      {"--top-k", &request->top_k, "Experts for each token (default 1)", "N"},
      {"--seq", &request->sequence, "Tokens in a batch (default 4096)", "N"},
      {"--owners", &request->owners, "Each expert's rank (default: even)", "R,R,..."},
      {"--workers", &request->workers, "Matrix workers (default 24)", "N"},
      {"-o,--output", &request->output, "Write the image, or with `-` print it", "FILE"},
      {"--json", &request->json, "Print the whole config as JSON"},
      {"--verify", &request->verify, "Replay all ranks together"},
  };
  command.run = [request](const std::vector<std::string>& operands) {
    if (request->json && request->output == "-") {
      throw UsageError("--json and `-o -` would both write to standard output");
    }
    if (operands.empty()) {
      compile(*request);
    } else {
      inspect(*request, operands);
    }
    return kExitDone;
  };
  return command;
}

}  // namespace epweave
