#include "schedule/counters.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "contract/error.h"
#include "text/strings.h"

namespace epweave::schedule {
namespace {

constexpr std::uint32_t kReservedSlots = 20;  // The final counter, and room for a kernel's own.
constexpr std::uint32_t kFewestSlots = 1024;
constexpr std::uint32_t kSlotAlignment = 16;

// Whether the task for one of this rank's experts needs only that expert's rows.
bool waits_by_expert(const Operator& op) { return op.axes.expert && op.fill != Fill::kDispatch; }

// Whether its tasks signal on the rank that owns their expert.
bool signals_by_expert(const Operator& op) { return op.axes.expert && op.fill != Fill::kCombine; }

// Each operator's producers, without those that another of them has already waited for.
std::vector<std::vector<std::size_t>> nearest_producers(const Graph& graph) {
  std::vector<std::vector<std::size_t>> producers = producers_of(graph);
  std::vector<std::set<std::size_t>> covered(producers.size());
  for (std::size_t at = 0; at < producers.size(); ++at) {
    std::set<std::size_t> implied;
    for (const std::size_t producer : producers[at]) {
      // A transfer's signal speaks for another rank, and one expert's only for that expert.
      const Operator& through = graph.operators[producer];
      if (through.fill != Fill::kCompute) continue;
      for (const std::size_t earlier : covered[producer]) {
        if (!through.axes.expert || signals_by_expert(graph.operators[earlier])) {
          implied.insert(earlier);
        }
      }
    }
    std::erase_if(producers[at], [&](std::size_t producer) { return implied.contains(producer); });
    covered[at] = std::move(implied);
    covered[at].insert(producers[at].begin(), producers[at].end());
  }
  return producers;
}

}  // namespace

Counters::Counters(const Graph& sorted, const Sizes& sizes)
    : signals_(sorted.operators.size()), waits_(sorted.operators.size()), used_(kReservedSlots) {
  const std::vector<Operator>& operators = sorted.operators;
  const auto producers = nearest_producers(sorted);

  // A task waits for one counter, so operators that feed the same one must signal together.
  std::vector<std::size_t> bank_of(operators.size());
  std::iota(bank_of.begin(), bank_of.end(), 0);
  for (const auto& joined : producers) {
    for (const std::size_t producer : joined) {
      const std::size_t from = bank_of[producer];
      const std::size_t to = bank_of[joined.front()];
      std::ranges::replace(bank_of, from, to);
    }
  }

  for (std::size_t number = 0; number < operators.size(); ++number) {
    std::vector<std::size_t> signallers;
    std::vector<std::size_t> waiters;
    bool by_expert = true;
    bool dispatched = false;
    for (std::size_t at = 0; at < operators.size(); ++at) {
      if (!producers[at].empty() && bank_of[producers[at].front()] == number) {
        waiters.push_back(at);
        by_expert = by_expert && waits_by_expert(operators[at]);
      }
      if (bank_of[at] != number) continue;
      if (!waiters.empty()) {
        throw Error(codes::kBadGraph,
                    concat('`', operators[waiters.front()].name,
                           "` waits for a counter that it must share with the later `",
                           operators[at].name, "`, since a task waits for only one"));
      }
      signallers.push_back(at);
      by_expert = by_expert && signals_by_expert(operators[at]);
      dispatched = dispatched || operators[at].fill == Fill::kDispatch;
    }
    if (waiters.empty()) continue;  // What nothing reads signals the final counter.

    Bank bank{Scope::kRank, used_};
    if (by_expert) bank.scope = dispatched ? Scope::kGlobalExpert : Scope::kLocalExpert;
    used_ += !by_expert ? 1 : (dispatched ? sizes.experts : sizes.most_held);
    for (const std::size_t at : signallers) signals_[at] = bank;
    for (const std::size_t at : waiters) waits_[at] = bank;
  }
}

std::uint32_t Counters::capacity() const {
  return std::max(kFewestSlots, (used_ + kSlotAlignment - 1) / kSlotAlignment * kSlotAlignment);
}

std::uint32_t Counters::awaited_by(const Task& task) const {
  return waits_[task.op] ? waits_[task.op]->slot_for(task) : kNone32;
}

std::uint32_t Counters::signalled_by(const Task& task) const {
  return signals_[task.op].slot_for(task);
}

std::uint32_t Counters::Bank::slot_for(const Task& task) const {
  if (scope == Scope::kRank) return first;
  return first + (scope == Scope::kGlobalExpert ? task.expert : task.local_expert);
}

}  // namespace epweave::schedule
