#include "cli/io/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

namespace epweave {
namespace {

constexpr std::size_t kMostWaitingResults = 512;
// More would save no time worth having, and each costs address space for its stack and its heap.
constexpr std::size_t kMostThreads = 8;

std::size_t usable_cores() {
  cpu_set_t allowed;
  if (::sched_getaffinity(0, sizeof allowed, &allowed) != 0) return kMostThreads;
  return static_cast<std::size_t>(CPU_COUNT(&allowed));
}

}  // namespace

void for_each_in_order(std::size_t count,
                       const std::function<std::function<void()>(std::size_t)>& work) {
  std::mutex mutex;
  std::condition_variable progress;
  std::vector<std::function<void()>> waiting(std::min(count, kMostWaitingResults));
  std::size_t started = 0;
  std::size_t finished = 0;
  std::exception_ptr failure;

  const auto serve = [&] {
    std::unique_lock lock(mutex);
    try {
      while (true) {
        progress.wait(lock, [&] { return failure || started - finished < kMostWaitingResults; });
        if (failure || started == count) return;
        const std::size_t index = started++;
        lock.unlock();
        std::function<void()> finish = work(index);
        lock.lock();
        waiting[index % waiting.size()] = std::move(finish);
        for (; waiting[finished % waiting.size()]; ++finished) {
          std::exchange(waiting[finished % waiting.size()], nullptr)();
        }
        progress.notify_all();
      }
    } catch (...) {
      if (!lock) lock.lock();
      if (!failure) failure = std::current_exception();
      progress.notify_all();
    }
  };

  {
    const std::size_t threads = std::min({count, usable_cores(), kMostThreads});
    std::vector<std::jthread> others;
    try {
      while (others.size() + 1 < threads) others.emplace_back(serve);
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer threads will do
    }
    serve();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace epweave
