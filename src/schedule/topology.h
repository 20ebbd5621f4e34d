#pragma once

#include <cstdint>
#include <vector>

#include "schedule/graph.h"

namespace epweave::schedule {

inline constexpr std::uint32_t kTileRows = 128;

// As a user states it, and so unchecked.
struct Topology {
  std::int64_t tp = 1;
  std::int64_t ep = 1;
  std::int64_t experts = 1;
  std::int64_t top_k = 1;
  std::int64_t sequence = 4096;
  std::int64_t matrix_workers = 24;
  // The rank that holds each expert. If empty, neighbouring experts share a rank, evenly.
  std::vector<std::int64_t> owners = {};
};

// A topology that has been checked, and what follows from it. Its bounds keep every product of
// these numbers that the builder forms within 64 bits.
struct Sizes {
  explicit Sizes(const Topology& topology);  // Throws Error.

  // The tasks that a split gives one expert, or the whole operator if it has no expert axis.
  [[nodiscard]] std::uint64_t tasks_each(const Axes& axes) const;

  std::uint32_t tp;
  std::uint16_t ranks;
  std::uint32_t experts;
  std::uint32_t top_k;
  std::uint32_t sequence;
  std::uint16_t matrix_workers;
  std::uint32_t rows;  // One rank's part of the sequence.
  std::uint32_t tiles;
  std::vector<std::uint16_t> owners;
  std::vector<std::vector<std::uint32_t>> held;  // Each rank's experts, ascending.
  std::uint32_t most_held = 0;
};

}  // namespace epweave::schedule
