#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "schedule/config.h"
#include "schedule/graph.h"
#include "schedule/topology.h"

namespace epweave::schedule {

// Which counter each task waits for and signals. Slots are numbered alike on every rank, so that a
// task can name one on another.
class Counters {
 public:
  Counters(const Graph& sorted, const Sizes& sizes);  // Throws Error.

  [[nodiscard]] std::uint32_t capacity() const;
  [[nodiscard]] std::uint32_t awaited_by(const Task& task) const;
  [[nodiscard]] std::uint32_t signalled_by(const Task& task) const;

 private:
  enum class Scope : std::uint8_t { kRank, kLocalExpert, kGlobalExpert };

  // The counters that one or more operators signal together.
  struct Bank {
    Scope scope = Scope::kRank;
    std::uint32_t first = kFinalEvent;

    [[nodiscard]] std::uint32_t slot_for(const Task& task) const;
  };

  std::vector<Bank> signals_;  // By operator, like `waits_`.
  std::vector<std::optional<Bank>> waits_;
  std::uint32_t used_;
};

}  // namespace epweave::schedule
