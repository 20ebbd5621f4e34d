#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "schedule/config.h"
#include "schedule/counters.h"
#include "schedule/graph.h"
#include "schedule/topology.h"

namespace epweave::schedule {

// Compiles a graph for a topology. Everything here throws Error.
class Builder {
 public:
  Builder(Graph graph, const Topology& topology);

  // About operators that lost their split.
  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }

  [[nodiscard]] RuntimeConfig build(std::int64_t rank) const;
  [[nodiscard]] std::vector<RuntimeConfig> build_all() const;

 private:
  [[nodiscard]] std::uint64_t task_count(const Operator& op, std::uint16_t rank) const;
  [[nodiscard]] std::uint64_t task_count(std::uint16_t rank) const;
  [[nodiscard]] RuntimeConfig allocate(std::uint16_t rank) const;
  void fill_tasks(std::uint16_t number, RuntimeConfig& config) const;
  void fill_thresholds(std::uint16_t number, RuntimeConfig& config) const;

  Graph graph_;
  std::vector<std::string> warnings_;
  Sizes sizes_;
  Counters counters_;
};

}  // namespace epweave::schedule
