#include "schedule/replay.h"

#include <array>
#include <optional>
#include <string>

#include "contract/error.h"
#include "text/strings.h"

namespace epweave::schedule {
namespace {

std::string describe(const RuntimeConfig& config, std::uint32_t number) {
  const Task& task = config.tasks[number];
  return concat(
      "task ", number, " (", task.op == kNone16 ? "the terminator" : config.operators[task.op].name,
      task.expert == kNone32 ? "" : concat(", expert ", task.expert),
      task.peer == kNone16 ? "" : concat(", peer ", task.peer), ") on rank ", config.rank);
}

void check_one_group(const std::vector<RuntimeConfig>& ranks) {
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    const RuntimeConfig& config = ranks[rank];
    if (config.ep != ranks.size() || config.rank != rank) {
      throw Error(codes::kReplayFailed,
                  concat("a replay needs one image for each of the ", config.ep, " ranks"));
    }
    if (config.graph != ranks[0].graph || config.owners != ranks[0].owners ||
        config.thresholds.size() != ranks[0].thresholds.size()) {
      throw Error(codes::kReplayFailed,
                  concat("ranks 0 and ", rank, " were built from different graphs or placements"));
    }
  }
}

void check_queued_once(const RuntimeConfig& config) {
  std::vector<std::uint32_t> times(config.tasks.size());
  for (const auto& queue : config.queues) {
    for (const std::uint32_t task : queue) ++times[task];
  }
  for (std::uint32_t task = 0; task < times.size(); ++task) {
    if (times[task] != 1) {
      throw Error(codes::kReplayFailed,
                  concat(describe(config, task), " is queued ", times[task], " times"));
    }
  }
}

class Replay {
 public:
  explicit Replay(const std::vector<RuntimeConfig>& ranks) : ranks_(ranks), heads_(ranks.size()) {
    for (const RuntimeConfig& config : ranks) {
      counters_.emplace_back(config.thresholds.size());
      awake_.push_back(config.rank);
    }
  }

  void run() {
    while (!awake_.empty()) {
      const RuntimeConfig& config = ranks_[awake_.back()];
      awake_.pop_back();
      for (std::size_t queue = 0; queue < config.queues.size(); ++queue) advance(config, queue);
    }
  }

  void check_finished() const {
    // Tasks are numbered in topological order, so the earliest operator is nearest to the cause.
    std::optional<std::pair<const RuntimeConfig*, std::uint32_t>> first;
    for (const RuntimeConfig& config : ranks_) {
      for (std::size_t queue = 0; queue < config.queues.size(); ++queue) {
        const std::size_t head = heads_[config.rank][queue];
        if (head == config.queues[queue].size()) continue;
        const std::uint32_t task = config.queues[queue][head];
        if (!first || config.tasks[task].op < first->first->tasks[first->second].op) {
          first.emplace(&config, task);
        }
      }
    }
    if (!first) return;
    const auto [config, task] = *first;
    const std::uint32_t event = config->tasks[task].wait_event;
    throw Error(codes::kReplayFailed,
                concat("deadlock: ", describe(*config, task), " is stuck on counter ", event,
                       ", which is at ", counters_[config->rank][event], " of ",
                       config->thresholds[event]));
  }

  void check_counters(const RuntimeConfig& config) const {
    for (std::uint32_t event = 0; event < config.thresholds.size(); ++event) {
      const std::uint64_t value = counters_[config.rank][event];
      if (value == config.thresholds[event]) continue;
      std::string cause = concat("counter ", event, " on rank ", config.rank, " ends at ", value,
                                 ", but its threshold is ", config.thresholds[event]);
      const auto waiter = std::ranges::find(config.tasks, event, &Task::wait_event);
      if (waiter != config.tasks.end()) {
        const auto number = static_cast<std::uint32_t>(waiter - config.tasks.begin());
        cause += concat(", so ", describe(config, number), " can start too soon");
      }
      throw Error(codes::kReplayFailed, cause);
    }
  }

 private:
  void advance(const RuntimeConfig& config, std::size_t queue) {
    for (std::size_t& head = heads_[config.rank][queue]; head < config.queues[queue].size();
         ++head) {
      const Task& task = config.tasks[config.queues[queue][head]];
      if (task.wait_event != kNone32 &&
          counters_[config.rank][task.wait_event] < config.thresholds[task.wait_event]) {
        return;
      }
      if (task.signal_event == kNone32) continue;
      std::uint64_t& counter = counters_[task.signal_rank][task.signal_event];
      const std::uint32_t threshold = ranks_[task.signal_rank].thresholds[task.signal_event];
      const bool was_short = counter < threshold;
      counter += config.event_increment;
      if (was_short && counter >= threshold) awake_.push_back(task.signal_rank);
    }
  }

  const std::vector<RuntimeConfig>& ranks_;
  std::vector<std::array<std::size_t, kQueueNames.size()>> heads_;
  std::vector<std::vector<std::uint64_t>> counters_;
  std::vector<std::uint32_t> awake_;  // Ranks on which a counter has just reached its threshold.
};

}  // namespace

Replayed replay(const std::vector<RuntimeConfig>& ranks) {
  check_one_group(ranks);
  for (const RuntimeConfig& config : ranks) check_queued_once(config);
  Replay replay(ranks);
  replay.run();
  replay.check_finished();
  Replayed totals;
  for (const RuntimeConfig& config : ranks) {
    replay.check_counters(config);
    totals.tasks += config.task_count;
    totals.counters += config.thresholds.size() - std::ranges::count(config.thresholds, 0U);
  }
  return totals;
}

}  // namespace epweave::schedule
