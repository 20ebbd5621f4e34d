#include "plan/balance.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "contract/placement.h"

namespace epweave {
namespace {

// These keep the search near linear. The last 0.001% of the balance is not worth a pass.
constexpr std::size_t kLookupsForEachExpert = 64;
constexpr std::size_t kPartnersCompared = 8;
constexpr double kLeastGain = 1e-5;

struct Experts {
  std::vector<std::size_t> run_of;
  const std::vector<double>& loads;
  std::int64_t ranks;
};

std::vector<double> rank_loads(const Owners& owners, std::int64_t ranks,
                               const std::vector<double>& loads) {
  std::vector<double> totals(ranks);
  for (std::size_t e = 0; e < owners.size(); ++e) totals[owners[e]] += loads[e];
  return totals;
}

// Swaps an expert of the busiest rank for a lighter one of its run, as long as that helps.
class Swapper {
 public:
  Swapper(Owners owners, const Experts& experts)
      : experts_(experts),
        owners_(std::move(owners)),
        totals_(rank_loads(owners_, experts.ranks, experts.loads)),
        held_(experts.ranks),
        most_work_(kLookupsForEachExpert * owners_.size()) {
    for (std::size_t e = 0; e < owners_.size(); ++e) held_[owners_[e]].insert(entry(e));
    for (std::int64_t rank = 0; rank < experts.ranks; ++rank) {
      if (!held_[rank].empty()) by_total_.emplace(totals_[rank], rank);
    }
  }

  // Stops when the busiest rank has no more than `enough`. Returns what it has.
  double run(double enough) {
    while (by_total_.rbegin()->first > enough && work_ < most_work_ && swap_once()) {
    }
    return by_total_.rbegin()->first;
  }

  [[nodiscard]] const Owners& owners() const { return owners_; }

 private:
  using Entry = std::tuple<std::size_t, double, std::size_t>;  // Run, load, expert.

  struct Swap {
    double after = 0;  // The greater of the two ranks' loads.
    std::size_t heavy = 0;
    std::size_t light = 0;
  };

  [[nodiscard]] Entry entry(std::size_t e) const {
    return {experts_.run_of[e], experts_.loads[e], e};
  }

  bool swap_once() {
    const auto [most, busiest] = *by_total_.rbegin();
    Swap best{most * (1 - kLeastGain)};
    for (std::size_t compared = 0; const auto& [total, partner] : by_total_) {
      const bool has_any = best.heavy != best.light;
      if ((most + total) / 2 >= best.after || work_ >= most_work_) break;
      if (has_any && ++compared == kPartnersCompared) break;
      compare(busiest, partner, best);
    }
    if (best.heavy == best.light) return false;
    move(best.heavy, owners_[best.light]);
    move(best.light, busiest);
    return true;
  }

  // The ideal swap moves half of the difference between the two ranks.
  void compare(std::int64_t busiest, std::int64_t partner, Swap& best) {
    const double ideal = (totals_[busiest] - totals_[partner]) / 2;
    const std::set<Entry>& own = held_[busiest];
    const std::set<Entry>& others = held_[partner];
    const auto consider = [&](const Entry& heavy, const Entry& light) {
      const double moved = std::get<1>(heavy) - std::get<1>(light);
      const double after = std::max(totals_[busiest] - moved, totals_[partner] + moved);
      if (std::get<0>(heavy) != std::get<0>(light) || after >= best.after) return;
      best = {after, std::get<2>(heavy), std::get<2>(light)};
    };
    for (auto end = own.end(); end != own.begin();) {
      const auto [run, load, expert] = *--end;
      ++work_;
      const auto above = others.lower_bound({run, load - ideal, 0});
      if (above != others.end()) consider(*end, *above);
      if (above != others.begin() && std::get<0>(*std::prev(above)) == run) {
        consider(*end, *std::prev(above));
      } else {
        end = own.lower_bound({run, 0, 0});  // Lighter ones of this run would move even less.
      }
    }
  }

  void move(std::size_t expert, std::int64_t rank) {
    held_[rank].insert(held_[owners_[expert]].extract(entry(expert)));
    add(owners_[expert], -experts_.loads[expert]);
    add(rank, experts_.loads[expert]);
    owners_[expert] = rank;
  }

  void add(std::int64_t rank, double load) {
    by_total_.erase({totals_[rank], rank});
    by_total_.emplace(totals_[rank] += load, rank);
  }

  const Experts& experts_;
  Owners owners_;
  std::vector<double> totals_;
  std::vector<std::set<Entry>> held_;
  std::set<std::pair<double, std::int64_t>> by_total_;
  std::size_t most_work_;
  std::size_t work_ = 0;
};

// Run by run, gives the heaviest expert to the lightest rank that has room for it.
Owners greedy(const Owners& start, const Experts& experts) {
  Owners owners(start.size());
  std::vector<double> totals(experts.ranks);
  std::vector<std::int64_t> room(experts.ranks);
  for (std::size_t e = 0; e < start.size();) {
    std::vector<std::size_t> order;
    std::set<std::pair<double, std::int64_t>> open;
    for (const std::size_t run = experts.run_of[e]; e < start.size() && experts.run_of[e] == run;
         ++e) {
      order.push_back(e);
      if (room[start[e]]++ == 0) open.emplace(totals[start[e]], start[e]);
    }
    std::ranges::stable_sort(order, std::greater(), [&](auto i) { return experts.loads[i]; });
    for (const std::size_t expert : order) {
      const std::int64_t rank = owners[expert] = open.extract(open.begin()).value().second;
      totals[rank] += experts.loads[expert];
      if (--room[rank] > 0) open.emplace(totals[rank], rank);
    }
  }
  return owners;
}

// Ranks with equal room can trade all their experts. Each gets the set that it holds most of.
Owners nearest_to(const Owners& start, Owners owners, const Experts& experts) {
  std::vector<std::vector<std::size_t>> room(experts.ranks);
  std::map<std::pair<std::int64_t, std::int64_t>, std::int64_t> shared;
  for (std::size_t e = 0; e < start.size(); ++e) {
    room[start[e]].push_back(experts.run_of[e]);
    ++shared[{owners[e], start[e]}];
  }
  std::vector<std::pair<std::pair<std::int64_t, std::int64_t>, std::int64_t>> pairs(shared.begin(),
                                                                                    shared.end());
  std::ranges::stable_sort(pairs, std::greater(), [](const auto& pair) { return pair.second; });
  std::map<std::vector<std::size_t>, std::set<std::int64_t>> ranks_by_room;
  std::vector<std::set<std::int64_t>*> vacant(experts.ranks);
  for (std::int64_t rank = 0; rank < experts.ranks; ++rank) {
    (vacant[rank] = &ranks_by_room[room[rank]])->insert(rank);
  }
  std::vector<std::int64_t> renamed(experts.ranks, -1);
  for (const auto& [pair, count] : pairs) {
    const auto [from, to] = pair;
    if (renamed[from] < 0 && vacant[from]->erase(to) > 0) renamed[from] = to;
  }
  for (std::int64_t& owner : owners) {
    if (renamed[owner] < 0) renamed[owner] = vacant[owner]->extract(vacant[owner]->begin()).value();
    owner = renamed[owner];
  }
  return owners;
}

}  // namespace

Owners even_owners(const std::vector<std::int64_t>& runs, std::int64_t ranks) {
  Owners owners;
  for (const std::int64_t count : runs) {
    for (std::int64_t e = 0; e < count; ++e) owners.push_back(even_owner(e, count, ranks));
  }
  return owners;
}

Owners balanced_owners(const Owners& start, const std::vector<std::int64_t>& runs,
                       std::int64_t ranks, const std::vector<double>& loads, double slack) {
  if (start.empty()) return start;
  Experts experts{{}, loads, ranks};
  for (std::size_t run = 0; run < runs.size(); ++run) {
    experts.run_of.insert(experts.run_of.end(), runs[run], run);
  }
  Swapper afresh(greedy(start, experts), experts);
  const double enough = std::min(afresh.run(0), Swapper(start, experts).run(0)) * (1 + slack);
  Swapper few(start, experts);
  return few.run(enough) <= enough ? few.owners() : nearest_to(start, afresh.owners(), experts);
}

double imbalance(const Owners& owners, std::int64_t ranks, const std::vector<double>& loads) {
  const std::vector<double> totals = rank_loads(owners, ranks, loads);
  const double sum = std::accumulate(totals.begin(), totals.end(), 0.0);
  return sum == 0 ? 1 : std::ranges::max(totals) * static_cast<double>(ranks) / sum;
}

std::int64_t count_moved(const Owners& before, const Owners& after) {
  return std::transform_reduce(before.begin(), before.end(), after.begin(), std::int64_t{0},
                               std::plus(), std::not_equal_to());
}

ExpertsByRank by_rank(const Owners& owners, std::int64_t ranks) {
  ExpertsByRank held(ranks);
  for (std::int64_t e = 0; e < std::ssize(owners); ++e) held[owners[e]].push_back(e);
  return held;
}

}  // namespace epweave
