#include "schedule/ordering.h"

#include <algorithm>
#include <span>
#include <tuple>

namespace epweave::schedule {
namespace {

using Run = std::span<std::uint32_t>;

// Visits each longest run of queue entries whose tasks have the same key.
void for_each_run(RuntimeConfig& config, const auto& key, const auto& visit) {
  for (std::vector<std::uint32_t>& queue : config.queues) {
    for (auto first = queue.begin(); first != queue.end();) {
      const auto shared = key(config.tasks[*first]);
      const auto last = std::find_if(first, queue.end(), [&](std::uint32_t task) {
        return key(config.tasks[task]) != shared;
      });
      visit(Run(first, last));
      first = last;
    }
  }
}

}  // namespace

void reverse_experts(RuntimeConfig& config) {
  const auto reverse = [](Run run) { std::ranges::reverse(run); };
  for_each_run(config, [](const Task& task) { return task.op; }, reverse);
  for_each_run(
      config, [](const Task& task) { return std::tuple(task.op, task.local_expert); }, reverse);
}

void start_transfers_at_own_rank(RuntimeConfig& config) {
  const auto round = [](const Task& task) {
    return std::tuple(task.op, task.local_expert, task.first_row, task.worker);
  };
  for_each_run(config, round, [&](Run run) {
    if (config.operators[config.tasks[run.front()].op].fill == Fill::kCompute) return;
    const auto is_onward = [&](std::uint32_t task) {
      return config.tasks[task].peer >= config.rank;
    };
    std::ranges::rotate(run, std::ranges::find_if(run, is_onward));
  });
}

void append_terminator(RuntimeConfig& config) {
  config.queue(Queue::kVector).push_back(config.task_count);
  config.tasks.push_back({.wait_event = kFinalEvent});
}

}  // namespace epweave::schedule
