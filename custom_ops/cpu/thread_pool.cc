#include "cpu/thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include "core/base/cgroup.h"
#include "core/base/interrupt.h"

namespace pf::cpu {
namespace {

constexpr int kMaxThreads = 256;
constexpr int kClosureBytes = 512;

// A worker spins this long before it sleeps, which outlasts the serial gaps inside a step and
// between the calls of a Python loop. Waking a sleeper takes as long as several small kernels.
constexpr std::chrono::microseconds kSpinTime{2000};

// The calling thread asks whether its call is interrupted once in so many items. The largest items
// take tens of milliseconds, and the smallest little longer than asking does.
constexpr unsigned kItemsPerCheck = 4;

bool interrupted_after_item() {
  thread_local unsigned items = 0;
  return ++items % kItemsPerCheck == 0 && is_interrupted();
}

// What a waiting thread prefetches. A step is bound by how fast each core reads, so a core that
// keeps reading through a barrier loses nothing by it.
class ReadAhead {
 public:
  void aim(const Upcoming& upcoming, int thread, int threads) {
    if (!upcoming.data) return;
    const auto start = [&](int64_t t) {
      return upcoming.parts * t / threads * upcoming.part_bytes;
    };
    next_ = static_cast<const char*>(upcoming.data) + start(thread);
    left_ = std::min(start(thread + 1) - start(thread), kMostBytes);
  }

  // Returns false if nothing is left. The memory may have been freed, which a prefetch ignores.
  bool fetch() {
    if (left_ <= 0) return false;
    for (int at = 0; at < kStep; at += 64) __builtin_prefetch(next_ + at, 0, 2);
    next_ += kStep, left_ -= kStep;
    return true;
  }

 private:
  static constexpr int64_t kMostBytes = 384 << 10;  // It must stay in a small L2 cache.
  static constexpr int kStep = 512;

  const char* next_ = nullptr;
  int64_t left_ = 0;
};

// Waits while `busy()`, and returns false if `patience` runs out first.
template <class Busy>
bool spin_while(Busy busy, ReadAhead& ahead, std::chrono::microseconds patience) {
  using Clock = std::chrono::steady_clock;
  Clock::time_point since;
  for (int64_t spins = 0; busy();) {
    if (ahead.fetch()) continue;
#ifdef __x86_64__
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
    if (++spins % 256 != 0) continue;
    if (spins == 256) since = Clock::now();
    if (std::chrono::duration_cast<decltype(patience)>(Clock::now() - since) > patience)
      return false;
    std::this_thread::yield();  // The awaited thread may need this very core.
  }
  return true;
}

struct Job {
  Task task;
  const void* closure;
  Upcoming upcoming;
  uint32_t number;
};

// One thread's share of a job. Moving a cache line between cores takes up to 150 ns, so all that
// the caller and a worker tell each other is in this one.
class alignas(128) Share {
 public:
  struct Item {
    int number, threads;
  };

  void offer(const Job& job, uint64_t threads, uint64_t first, uint64_t end) {
    job_ = job;
    left_.store((threads - 1) << 2 * kBits | end << kBits | first, std::memory_order_release);
  }

  bool empty() const { return size_of(left_.load(std::memory_order_relaxed)) == 0; }

  // The owner takes items from the front and the others from the back, which leaves the owner what
  // it has prefetched. The number is -1 if there is none, or if the job is not for this thread.
  Item take(int thread, bool from_front) {
    for (uint64_t left = left_.load(std::memory_order_relaxed);;) {
      const int first = left & kMask, size = size_of(left), threads = (left >> 2 * kBits) + 1;
      if (size == 0 || thread >= threads) return {-1, 0};
      const uint64_t rest = from_front ? left + 1 : left - (kMask + 1);
      if (left_.compare_exchange_weak(left, rest, std::memory_order_acquire,
                                      std::memory_order_relaxed)) {
        return {from_front ? first : first + size - 1, threads};
      }
    }
  }

  // Returns how many items nobody will take now.
  int withdraw() { return size_of(left_.exchange(0, std::memory_order_relaxed)); }

  // A job lasts until all its items are finished, so a thread may read it while it holds one.
  const Job& job() const { return job_; }

  // How many items the owner has ever finished, from any share.
  std::atomic<uint32_t> finished{0};

  static constexpr int kBits = 28;

 private:
  static constexpr uint64_t kMask = (uint64_t{1} << kBits) - 1;
  static int size_of(uint64_t left) { return (left >> kBits & kMask) - (left & kMask); }

  Job job_{};
  std::atomic<uint64_t> left_{0};  // The job's threads less one, the end, and the first item.
};

class Pool {
 public:
  // Reserves the workers for one `run`, unless another caller has them.
  bool try_take() { return !taken_.exchange(true, std::memory_order_acquire); }

  void run(int threads, int items, Job job) {
    add_workers(threads - 1);
    job.number = ++jobs_;
    for (int64_t t = threads - 1; t >= 0; --t) {
      shares_[t].offer(job, threads, items * t / threads, items * (t + 1) / threads);
    }
    // A worker counts itself before it looks at its share, so one of the two sees the other.
    if (sleepers_.fetch_add(0) > 0) {
      const std::lock_guard<std::mutex> lock(mutex_);
      ++alarms_;
      wake_.notify_all();
    }

    int unfinished = items;
    bool interrupted = false;
    for (int t = 0, previous = -1; t < threads && !interrupted; ++t) {
      for (int item; !interrupted && (item = shares_[t].take(0, t == 0).number) >= 0;) {
        job.task(job.closure, item, 0, std::exchange(previous, item));
        --unfinished;
        interrupted = interrupted_after_item();
        // The check may run a signal handler that forks. The child then finds a new pool, which is
        // not taken, and must give up, since its workers' items are lost.
        if (!taken_.load(std::memory_order_relaxed)) fail_interrupted();
      }
    }
    for (int t = 0; t < threads && interrupted; ++t) unfinished -= shares_[t].withdraw();
    ReadAhead ahead;
    ahead.aim(job.upcoming, 0, threads);
    const auto busy = [&] {
      for (int t = 1; t < threads; ++t) {
        const uint32_t finished = shares_[t].finished.load(std::memory_order_acquire);
        unfinished -= finished - std::exchange(counted_[t], finished);
      }
      return unfinished > 0;
    };
    spin_while(busy, ahead, std::chrono::microseconds::max());
    taken_.store(false, std::memory_order_release);
    if (interrupted) fail_interrupted();
  }

 private:
  void serve(int thread) {
    Share& own = shares_[thread];
    ReadAhead ahead;
    uint32_t last_job = 0, finished = 0;
    for (int previous = -1;;) {
      if (!spin_while([&] { return own.empty(); }, ahead, kSpinTime)) sleep(own);
      // The thread's own share, and then the rest of the others'.
      for (int i = 0, threads = thread + 1; i < threads; ++i) {
        Share& share = shares_[(thread + i) % threads];
        // Its own share fills again when the next job begins.
        while (&share == &own || own.empty()) {
          const Share::Item item = share.take(thread, &share == &own);
          if (item.number < 0) break;
          const Job& job = share.job();
          if (std::exchange(last_job, job.number) != job.number) {
            // The closure's lines come from the caller's core, and should travel together.
            for (int at = 0; at < kClosureBytes; at += 64) {
              __builtin_prefetch(static_cast<const char*>(job.closure) + at);
            }
            previous = -1, threads = item.threads;
            ahead.aim(job.upcoming, thread, threads);
          }
          job.task(job.closure, item.number, thread, std::exchange(previous, item.number));
          own.finished.store(++finished, std::memory_order_release);
        }
      }
    }
  }

  void sleep(const Share& own) {
    std::unique_lock<std::mutex> lock(mutex_);
    ++sleepers_;
    // The share may be empty again by the time a worker wakes, but more jobs will follow.
    if (own.empty()) wake_.wait(lock, [&, before = alarms_] { return alarms_ != before; });
    --sleepers_;
  }

  void add_workers(int wanted) {
    if (workers_ >= wanted) return;
    // Workers start with every signal blocked, so that signals go to the program's own threads.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
      for (; workers_ < wanted; ++workers_) std::thread(&Pool::serve, this, workers_ + 1).detach();
    } catch (const std::system_error&) {
      // The threads that exist take the missing ones' shares.
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  std::atomic<bool> taken_{false};
  std::atomic<int> sleepers_{0};
  int workers_ = 0;
  uint32_t jobs_ = 0, alarms_ = 0;
  uint32_t counted_[kMaxThreads] = {};  // Each share's `finished`, when the caller last looked.
  std::mutex mutex_;
  std::condition_variable wake_;
  Share shares_[kMaxThreads];
};

// The pool is never destroyed, since its workers run until the process ends. A forked child has
// none of those workers, and starts a new pool.
Pool& pool() {
  static Pool* current = [] {
    pthread_atfork(nullptr, nullptr, [] { new (&pool()) Pool; });
    return new Pool;
  }();
  return *current;
}

}  // namespace

int available_cores() {
  const int quota = std::min<int64_t>(cgroup_limits().cores, kMaxThreads);
  cpu_set_t allowed;
  const int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                        ? CPU_COUNT(&allowed)
                        : static_cast<int>(std::thread::hardware_concurrency());
  return std::clamp(cores, 1, quota);
}

void run_items(int threads, int items, Task task, const void* closure, const Upcoming& upcoming) {
  if (items == 1) return task(closure, 0, 0, -1);
  threads = std::min({threads, items, kMaxThreads});
  if (threads > 1 && items < 1 << Share::kBits && pool().try_take()) {
    return pool().run(threads, items, {task, closure, upcoming, 0});
  }
  for (int item = 0; item < items; ++item) {
    task(closure, item, 0, item - 1);
    if (interrupted_after_item()) fail_interrupted();
  }
}

}  // namespace pf::cpu
