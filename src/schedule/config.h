#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "schedule/graph.h"

namespace epweave::schedule {

// A field that does not apply has all its bits set.
inline constexpr std::uint16_t kNone16 = std::numeric_limits<std::uint16_t>::max();
inline constexpr std::uint32_t kNone32 = std::numeric_limits<std::uint32_t>::max();
inline constexpr std::uint32_t kFinalEvent = 0;

// Waits until one counter here reaches its threshold, runs, and adds to one counter on any rank.
struct Task {
  std::uint16_t op = kNone16;  // None for the terminator.
  std::uint16_t peer = kNone16;
  std::uint16_t worker = kNone16;
  std::uint16_t signal_rank = kNone16;
  std::uint32_t expert = kNone32;
  std::uint32_t local_expert = kNone32;  // The expert's position on its owner.
  // Within the rows that one rank has for one expert. The real count may leave a task empty.
  std::uint32_t first_row = 0;
  std::uint32_t rows = 0;
  std::uint32_t wait_event = kNone32;
  std::uint32_t signal_event = kNone32;

  bool operator==(const Task&) const = default;
};

struct TaskRange {
  std::string name;  // The operator's.
  Queue queue = Queue::kVector;
  Fill fill = Fill::kCompute;
  std::uint32_t first_task = 0;
  std::uint32_t task_count = 0;

  bool operator==(const TaskRange&) const = default;
};

// All that one rank needs in order to run a graph. docs/internals.md describes each field.
struct RuntimeConfig {
  std::string graph;
  Direction direction = Direction::kForward;
  std::uint32_t rank = 0;
  std::uint32_t tp = 0;
  std::uint32_t ep = 0;
  std::uint32_t top_k = 0;
  std::uint32_t sequence = 0;
  std::uint32_t tile_rows = 0;
  std::uint32_t matrix_workers = 0;
  std::uint32_t vector_workers = 0;
  std::uint32_t event_increment = 1;
  std::uint32_t task_count = 0;  // Without the terminator, which is the last of `tasks`.
  std::uint64_t send_rows = 0;
  std::uint64_t receive_rows = 0;
  std::uint64_t scratch_words = 0;
  std::vector<std::uint16_t> owners;
  std::vector<TaskRange> operators;
  std::vector<std::uint32_t> thresholds;  // One for each event slot.
  std::vector<Task> tasks;
  std::array<std::vector<std::uint32_t>, kQueueNames.size()> queues;  // Task numbers, in order.

  std::vector<std::uint32_t>& queue(Queue which) { return queues[static_cast<std::size_t>(which)]; }
  bool operator==(const RuntimeConfig&) const = default;
};

}  // namespace epweave::schedule
