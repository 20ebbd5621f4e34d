#include "schedule/topology.h"

#include <algorithm>
#include <string_view>

#include "contract/error.h"
#include "contract/placement.h"
#include "text/strings.h"

namespace epweave::schedule {
namespace {

constexpr std::uint16_t kMostRanks = 1U << 14U;
constexpr std::uint16_t kMostWorkers = 1U << 10U;
constexpr std::uint32_t kMostExperts = 1U << 16U;
constexpr std::uint32_t kLongestSequence = 1U << 30U;

template <typename Number>
Number checked(std::string_view name, std::int64_t value, Number most) {
  if (value < 1) throw Error(codes::kBadTopology, concat(name, " must be at least 1, not ", value));
  if (value > most) {
    throw Error(codes::kOverflow, concat(name, ' ', value, " overflows its limit of ", most));
  }
  return static_cast<Number>(value);
}

std::uint32_t divide_up(std::uint32_t total, std::uint32_t part) {
  return (total + part - 1) / part;
}

}  // namespace

Sizes::Sizes(const Topology& topology)
    : tp(checked("tp", topology.tp, kMostRanks)),
      ranks(checked("ep", topology.ep, kMostRanks)),
      experts(checked("the number of experts", topology.experts, kMostExperts)),
      top_k(checked("top-k", topology.top_k, kMostExperts)),
      sequence(checked("the sequence length", topology.sequence, kLongestSequence)),
      matrix_workers(checked("the number of workers", topology.matrix_workers, kMostWorkers)),
      rows(divide_up(sequence, tp)),
      tiles(divide_up(rows, kTileRows)),
      held(ranks) {
  if (top_k > experts) {
    throw Error(codes::kBadTopology, concat("top-k is ", top_k, ", of only ", experts, " experts"));
  }
  if (!topology.owners.empty() && topology.owners.size() != experts) {
    throw Error(codes::kBadTopology,
                concat(topology.owners.size(), " owners are given for ", experts, " experts"));
  }
  for (std::uint32_t expert = 0; expert < experts; ++expert) {
    const std::int64_t owner = topology.owners.empty() ? even_owner(expert, experts, topology.ep)
                                                       : topology.owners[expert];
    if (owner < 0 || owner >= ranks) {
      throw Error(codes::kBadTopology, concat("the owner of expert ", expert, ", rank ", owner,
                                              ", is out of range for ep ", ranks));
    }
    owners.push_back(static_cast<std::uint16_t>(owner));
    held[owners.back()].push_back(expert);
    most_held = std::max(most_held, static_cast<std::uint32_t>(held[owners.back()].size()));
  }
}

std::uint64_t Sizes::tasks_each(const Axes& axes) const {
  return std::uint64_t{axes.tile ? tiles : 1U} * (axes.worker ? matrix_workers : 1U) *
         (axes.peer ? ranks : 1U);
}

}  // namespace epweave::schedule
