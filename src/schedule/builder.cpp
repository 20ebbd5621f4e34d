#include "schedule/builder.h"

#include <algorithm>
#include <utility>

#include "contract/error.h"
#include "schedule/ordering.h"
#include "text/strings.h"

namespace epweave::schedule {
namespace {

constexpr std::uint64_t kMostTasks = 1U << 24U;
constexpr std::uint64_t kMostEntriesReplayed = 1U << 26U;

Graph sorted(Graph graph) {
  sort_operators(graph);
  return graph;
}

void require_at_most(std::uint64_t count, std::uint64_t most, std::string_view what) {
  if (count > most) {
    throw Error(codes::kOverflow, concat(what, ", ", count, ", overflows its limit of ", most));
  }
}

}  // namespace

Builder::Builder(Graph graph, const Topology& topology)
    : graph_(sorted(std::move(graph))),
      warnings_(propagate_splits(graph_)),
      sizes_(topology),
      counters_(graph_, sizes_) {}

RuntimeConfig Builder::build(std::int64_t rank) const {
  if (rank < 0 || rank >= sizes_.ranks) {
    throw Error(codes::kBadTopology, concat("rank ", rank, " is out of range: ep ", sizes_.ranks,
                                            " has ranks 0 to ", sizes_.ranks - 1));
  }
  RuntimeConfig config = allocate(static_cast<std::uint16_t>(rank));
  for (std::size_t number = 0; number < graph_.operators.size(); ++number) {
    fill_tasks(static_cast<std::uint16_t>(number), config);
    fill_thresholds(static_cast<std::uint16_t>(number), config);
  }
  if (graph_.last_expert_first) reverse_experts(config);
  start_transfers_at_own_rank(config);
  append_terminator(config);
  return config;
}

std::vector<RuntimeConfig> Builder::build_all() const {
  std::uint64_t entries = 0;
  for (std::uint16_t rank = 0; rank < sizes_.ranks; ++rank) {
    entries += task_count(rank) + counters_.capacity();
  }
  require_at_most(entries, kMostEntriesReplayed, "the number of tasks and counters on all ranks");
  std::vector<RuntimeConfig> configs;
  configs.reserve(sizes_.ranks);
  for (std::uint16_t rank = 0; rank < sizes_.ranks; ++rank) configs.push_back(build(rank));
  return configs;
}

std::uint64_t Builder::task_count(const Operator& op, std::uint16_t rank) const {
  const std::uint64_t each = sizes_.tasks_each(op.axes);
  if (!op.axes.expert) return each;
  // For a dispatch, the peer and the position there together name one of all the experts.
  if (op.fill == Fill::kDispatch) return each / sizes_.ranks * sizes_.experts;
  return each * sizes_.held[rank].size();
}

std::uint64_t Builder::task_count(std::uint16_t rank) const {
  std::uint64_t total = 0;
  for (const Operator& op : graph_.operators) {
    total += task_count(op, rank);
    require_at_most(total, kMostTasks, concat("the number of tasks up to `", op.name, '`'));
  }
  return total;
}

RuntimeConfig Builder::allocate(std::uint16_t rank) const {
  const std::uint64_t held = sizes_.held[rank].size();
  RuntimeConfig config;
  config.graph = graph_.name;
  config.direction = graph_.direction;
  config.rank = rank;
  config.tp = sizes_.tp;
  config.ep = sizes_.ranks;
  config.top_k = sizes_.top_k;
  config.sequence = sizes_.sequence;
  config.tile_rows = kTileRows;
  config.matrix_workers = sizes_.matrix_workers;
  config.vector_workers = 2 * config.matrix_workers;
  config.task_count = static_cast<std::uint32_t>(task_count(rank));
  config.send_rows = std::uint64_t{sizes_.rows} * sizes_.top_k;
  config.receive_rows = std::min<std::uint64_t>(sizes_.top_k, held) * sizes_.rows * sizes_.ranks;
  config.scratch_words = held * (config.matrix_workers + config.vector_workers);
  config.owners = sizes_.owners;
  config.thresholds.resize(counters_.capacity());
  config.tasks.reserve(config.task_count + 1);
  for (const Queue queue : {Queue::kMatrix, Queue::kVector}) {
    std::uint64_t length = 1;
    for (const Operator& op : graph_.operators) {
      if (op.queue == queue) length += task_count(op, rank);
    }
    config.queue(queue).reserve(length);
  }
  return config;
}

void Builder::fill_tasks(std::uint16_t number, RuntimeConfig& config) const {
  const Operator& op = graph_.operators[number];
  const Axes& axes = op.axes;
  const auto rank = static_cast<std::uint16_t>(config.rank);
  const auto first = static_cast<std::uint32_t>(config.tasks.size());
  const std::uint16_t peers = axes.peer ? sizes_.ranks : 1;
  const std::uint16_t workers = axes.worker ? sizes_.matrix_workers : 1;

  // For each position on a rank, the tasks of one tile and worker.
  std::vector<std::vector<Task>> patterns(axes.expert ? sizes_.most_held : 1);
  for (std::uint16_t peer = 0; peer < peers; ++peer) {
    const auto& experts = sizes_.held[op.fill == Fill::kDispatch ? peer : rank];
    for (std::uint32_t local = 0; local < (axes.expert ? experts.size() : 1); ++local) {
      Task task{.op = number,
                .peer = axes.peer ? peer : kNone16,
                .signal_rank = op.fill == Fill::kCompute ? rank : peer,
                .expert = axes.expert ? experts[local] : kNone32,
                .local_expert = axes.expert ? local : kNone32};
      task.wait_event = counters_.awaited_by(task);
      task.signal_event = counters_.signalled_by(task);
      patterns[local].push_back(task);
    }
  }

  const std::uint32_t step = axes.tile ? kTileRows : sizes_.rows;
  for (const std::vector<Task>& pattern : patterns) {
    for (std::uint32_t row = 0; row < sizes_.rows && !pattern.empty(); row += step) {
      for (std::uint16_t worker = 0; worker < workers; ++worker) {
        for (Task task : pattern) {
          task.worker = axes.worker ? worker : kNone16;
          task.first_row = row;
          task.rows = std::min(step, sizes_.rows - row);
          config.queue(op.queue).push_back(static_cast<std::uint32_t>(config.tasks.size()));
          config.tasks.push_back(task);
        }
      }
    }
  }
  const auto count = static_cast<std::uint32_t>(config.tasks.size()) - first;
  config.operators.push_back({op.name, op.queue, op.fill, first, count});
}

// Worked out from the topology, so that no other rank has to be built.
void Builder::fill_thresholds(std::uint16_t number, RuntimeConfig& config) const {
  const Operator& op = graph_.operators[number];
  const std::uint64_t each = sizes_.tasks_each(op.axes);
  const auto expect = [&](const Task& task, std::uint64_t signals) {
    std::uint32_t& threshold = config.thresholds[counters_.signalled_by(task)];
    require_at_most(threshold + signals, kNone32, concat("the threshold after `", op.name, '`'));
    threshold += static_cast<std::uint32_t>(signals);
  };
  if (!op.axes.expert) {
    expect({.op = number}, each);
  } else if (op.fill == Fill::kCombine) {
    expect({.op = number}, each / sizes_.ranks * sizes_.experts);
  } else {
    std::uint32_t local = 0;
    for (const std::uint32_t expert : sizes_.held[config.rank]) {
      expect({.op = number, .expert = expert, .local_expert = local++}, each);
    }
  }
}

}  // namespace epweave::schedule
