#include "cli/io/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <utility>
#include <vector>

#include "cli/io/platform.h"

namespace epweave {
namespace {

constexpr std::size_t kMostWaitingResults = 512;
// More would save no time worth having, and each costs address space for its stack and its heap.
constexpr std::size_t kMostThreads = 8;

// What a main thread has, and the limits on nesting count on. macOS gives the others 512 KiB.
constexpr std::size_t kStackBytes = std::size_t{8} << 20U;

// On this thread and on as many more as can be started, up to `threads` in all.
void run_on_threads(std::size_t threads, std::function<void()> serve) {
  const auto start = [](void* task) -> void* {
    (*static_cast<std::function<void()>*>(task))();
    return nullptr;
  };
  std::vector<pthread_t> others;
  others.reserve(threads);
  pthread_attr_t settings;
  ::pthread_attr_init(&settings);
  ::pthread_attr_setstacksize(&settings, kStackBytes);
  for (pthread_t other{};
       others.size() + 1 < threads && ::pthread_create(&other, &settings, start, &serve) == 0;) {
    others.push_back(other);
  }
  ::pthread_attr_destroy(&settings);
  serve();
  for (const pthread_t other : others) ::pthread_join(other, nullptr);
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

  run_on_threads(std::min({count, usable_cores(), kMostThreads}), serve);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace epweave
