#include "cli/output/schedule_text.h"

#include <limits>

#include "schedule/image.h"
#include "text/strings.h"

// A config has up to 16 million tasks, too many for a tree of JSON values, so its JSON is written
// directly. Its names are plain words, and none needs escaping.
namespace epweave {
namespace {

using schedule::RuntimeConfig;

std::string_view word(auto value, const auto& names) {
  return names[static_cast<std::size_t>(value)];
}

template <typename Number>
std::string or_null(Number value) {
  return value == std::numeric_limits<Number>::max() ? "null" : std::to_string(value);
}

std::string padded(std::string_view text, std::size_t width) {
  return concat(text, std::string(width - std::min(width, text.size()), ' '));
}

std::string task_json(const RuntimeConfig& config, const schedule::Task& task) {
  const bool waits = task.wait_event != schedule::kNone32;
  return concat(
      R"({"operator": )",
      task.op == schedule::kNone16 ? "null" : concat('"', config.operators[task.op].name, '"'),
      R"(, "expert": )", or_null(task.expert), R"(, "local_expert": )", or_null(task.local_expert),
      R"(, "peer": )", or_null(task.peer), R"(, "worker": )", or_null(task.worker),
      R"(, "first_row": )", task.first_row, R"(, "rows": )", task.rows, R"(, "wait_event": )",
      or_null(task.wait_event), R"(, "threshold": )",
      waits ? concat(config.thresholds[task.wait_event]) : "null", R"(, "signal_rank": )",
      or_null(task.signal_rank), R"(, "signal_event": )", or_null(task.signal_event), '}');
}

std::string lines_of(const std::vector<std::string>& items) {
  return concat("[\n    ", join(items, ",\n    "), "\n  ]");
}

}  // namespace

std::string schedule_summary(const RuntimeConfig& config) {
  std::string text =
      concat(config.graph, " on rank ", config.rank, " of ", config.ep, ": ",
             std::ranges::count(config.owners, config.rank), " of ", config.owners.size(),
             " experts, top-", config.top_k, ", sequence ", config.sequence, ", tp ", config.tp,
             '\n', config.task_count, " tasks, ", config.thresholds.size(), " event slots, ",
             config.matrix_workers, " matrix and ", config.vector_workers, " vector workers\n",
             "room for ", config.send_rows, " rows out and ", config.receive_rows, " in\n\n");
  std::size_t width = 10;
  for (const auto& op : config.operators) width = std::max(width, op.name.size() + 2);
  text += concat(padded("Operator", width), "Queue   Tasks\n");
  for (const auto& op : config.operators) {
    text += concat(padded(op.name, width), word(op.queue, schedule::kQueueNames), "  ",
                   op.task_count, '\n');
  }
  return text;
}

std::string schedule_json(const RuntimeConfig& config) {
  std::vector<std::string> operators;
  operators.reserve(config.operators.size());
  for (const auto& op : config.operators) {
    operators.push_back(concat(R"({"name": ")", op.name, R"(", "queue": ")",
                               word(op.queue, schedule::kQueueNames), R"(", "fill": ")",
                               word(op.fill, schedule::kFillNames), R"(", "first_task": )",
                               op.first_task, R"(, "task_count": )", op.task_count, '}'));
  }
  std::vector<std::string> events;
  for (std::size_t event = 0; event < config.thresholds.size(); ++event) {
    if (config.thresholds[event] == 0) continue;
    events.push_back(
        concat(R"({"event": )", event, R"(, "threshold": )", config.thresholds[event], '}'));
  }
  std::vector<std::string> tasks;
  tasks.reserve(config.tasks.size());
  for (const auto& task : config.tasks) tasks.push_back(task_json(config, task));

  std::string text = concat("{\n  \"format\": ", schedule::kImageVersion);
  const auto member = [&](std::string_view key, const auto&... value) {
    text += concat(",\n  \"", key, "\": ", value...);
  };
  member("kind", R"("epweave-schedule")");
  member("graph", '"', config.graph, '"');
  member("direction", '"', word(config.direction, schedule::kDirectionNames), '"');
  member("rank", config.rank);
  member("task_count", config.task_count);
  member("event_capacity", config.thresholds.size());
  member("event_increment", config.event_increment);
  member("tp", config.tp);
  member("ep", config.ep);
  member("experts", config.owners.size());
  member("top_k", config.top_k);
  member("sequence", config.sequence);
  member("tile_rows", config.tile_rows);
  member("matrix_workers", config.matrix_workers);
  member("vector_workers", config.vector_workers);
  member("send_rows", config.send_rows);
  member("receive_rows", config.receive_rows);
  member("scratch_words", config.scratch_words);
  member("owners", '[', join(config.owners, ", "), ']');
  member("operators", lines_of(operators));
  member("events", lines_of(events));
  member("matrix_queue", '[', join(config.queues[0], ", "), ']');
  member("vector_queue", '[', join(config.queues[1], ", "), ']');
  member("tasks", lines_of(tasks));
  return text + "\n}\n";
}

}  // namespace epweave
