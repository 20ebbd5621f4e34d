#include "plan/placement.h"

#include <algorithm>
#include <numeric>

#include "contract/error.h"

namespace epweave {
namespace {

constexpr std::int64_t kLoadsFormat = 1;
constexpr double kLargestLoad = 1e30;
constexpr std::size_t kMostComparisons = 20'000'000;

std::vector<double> rank_loads(const Owners& owners, std::int64_t ranks,
                               const std::vector<double>& loads) {
  std::vector<double> totals(ranks);
  for (std::size_t e = 0; e < owners.size(); ++e) totals[owners[e]] += loads[e];
  return totals;
}

// Gives the heaviest expert to the lightest rank that has room for one of its run.
Owners greedy(const Owners& even, const std::vector<std::size_t>& run_of, std::int64_t ranks,
              const std::vector<double>& loads) {
  std::vector<std::map<std::int64_t, int>> room(run_of.back() + 1);
  for (std::size_t e = 0; e < even.size(); ++e) ++room[run_of[e]][even[e]];
  std::vector<std::size_t> order(even.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](std::size_t e) { return loads[e]; });
  Owners owners(even.size());
  std::vector<double> totals(ranks);
  for (const std::size_t e : order) {
    auto& open = room[run_of[e]];
    const auto lightest =
        std::ranges::min_element(open, {}, [&](const auto& rank) { return totals[rank.first]; });
    owners[e] = lightest->first;
    totals[owners[e]] += loads[e];
    if (--lightest->second == 0) open.erase(lightest);
  }
  return owners;
}

// Swaps an expert of the busiest rank for a lighter one, for as long as that helps.
void refine(Owners& owners, const std::vector<std::size_t>& run_of, std::int64_t ranks,
            const std::vector<double>& loads) {
  for (std::size_t work = 0; work < kMostComparisons;) {
    const std::vector<double> totals = rank_loads(owners, ranks, loads);
    const std::int64_t busiest = std::ranges::max_element(totals) - totals.begin();
    double best = totals[busiest] * (1 - 1e-9);
    std::pair<std::size_t, std::size_t> swap;
    for (std::size_t a = 0; a < owners.size(); ++a) {
      for (std::size_t b = 0; owners[a] == busiest && b < owners.size(); ++b, ++work) {
        const double moved = loads[a] - loads[b];
        const double after = std::max(totals[busiest] - moved, totals[owners[b]] + moved);
        if (run_of[a] != run_of[b] || after >= best) continue;
        best = after;
        swap = {a, b};
      }
    }
    if (swap.first == swap.second) return;
    std::swap(owners[swap.first], owners[swap.second]);
  }
}

}  // namespace

Loads parse_loads(std::string_view text) {
  const Json document = Json::parse(text, codes::kBadLoads);
  const JsonField root(document, codes::kBadLoads);
  root.expect_format("epweave-loads", kLoadsFormat);
  Loads loads;
  for (const auto& [block, field] : root["loads"].members()) {
    std::vector<double> rows;
    for (const JsonField& load : field.items()) {
      rows.push_back(load.number());
      if (rows.back() < 0 || rows.back() > kLargestLoad) load.reject("must be a count of rows");
    }
    loads[block] = std::move(rows);
  }
  return loads;
}

Owners even_owners(const std::vector<std::int64_t>& runs, std::int64_t ranks) {
  Owners owners;
  for (const std::int64_t count : runs) {
    for (std::int64_t e = 0; e < count; ++e) owners.push_back(e * ranks / count);
  }
  return owners;
}

Owners balanced_owners(const std::vector<std::int64_t>& runs, std::int64_t ranks,
                       const std::vector<double>& loads) {
  std::vector<std::size_t> run_of;
  for (std::size_t run = 0; run < runs.size(); ++run) run_of.insert(run_of.end(), runs[run], run);
  Owners from_even = even_owners(runs, ranks);
  Owners from_greedy = greedy(from_even, run_of, ranks, loads);
  refine(from_even, run_of, ranks, loads);
  refine(from_greedy, run_of, ranks, loads);
  return imbalance(from_greedy, ranks, loads) < imbalance(from_even, ranks, loads) ? from_greedy
                                                                                   : from_even;
}

double imbalance(const Owners& owners, std::int64_t ranks, const std::vector<double>& loads) {
  const std::vector<double> totals = rank_loads(owners, ranks, loads);
  const double sum = std::accumulate(totals.begin(), totals.end(), 0.0);
  return sum == 0 ? 1 : std::ranges::max(totals) * static_cast<double>(ranks) / sum;
}

ExpertsByRank by_rank(const Owners& owners, std::int64_t ranks) {
  ExpertsByRank held(ranks);
  for (std::int64_t e = 0; e < std::ssize(owners); ++e) held[owners[e]].push_back(e);
  return held;
}

}  // namespace epweave
