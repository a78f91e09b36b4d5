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

#include "core/base/cgroup.h"
#include "core/base/interrupt.h"

namespace pf::cpu {
namespace {

constexpr int kMaxThreads = 256;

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

// Waits while `busy()`, and returns false if the deadline comes first.
template <class Busy>
bool spin_while(Busy busy, std::chrono::steady_clock::time_point deadline) {
  for (int spins = 1; busy(); ++spins) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
    if (spins % 256 != 0) continue;
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();  // The awaited thread may need this very core.
  }
  return true;
}

class Pool {
 public:
  // Reserves the workers for one `run`, unless another caller has them.
  bool try_take() { return !taken_.exchange(true, std::memory_order_acquire); }

  void run(int threads, int items, Task task, const void* closure) {
    add_workers(threads - 1);
    task_ = task;
    closure_ = closure;
    threads_ = threads;
    for (int t = 0; t < threads; ++t) {
      shares_[t].next.store(int64_t{items} * t / threads, std::memory_order_relaxed);
      shares_[t].end = int64_t{items} * (t + 1) / threads;
    }
    gate_.store((job_of(gate_.load(std::memory_order_relaxed)) + 1) << 32 | kOpen);
    if (sleepers_.load() > 0) {
      const std::lock_guard<std::mutex> lock(mutex_);
      wake_.notify_all();
    }
    const bool completed = work(0);
    for (int t = 0; t < threads && !completed; ++t) shares_[t].next = shares_[t].end;
    gate_.fetch_and(~kOpen);
    spin_while([&] { return (gate_.load(std::memory_order_acquire) & kInside) != 0; },
               std::chrono::steady_clock::time_point::max());
    taken_.store(false, std::memory_order_release);
    if (!completed) fail_interrupted();
  }

 private:
  // The gate holds the job's number, whether workers may still enter it, and how many are inside.
  static constexpr uint64_t kOpen = uint64_t{1} << 31, kInside = kOpen - 1;
  static uint64_t job_of(uint64_t gate) { return gate >> 32; }

  // Runs the thread's own share and then the rest of the others'. Thread 0 is the caller, and
  // returns false if it is interrupted. The check may run a signal handler that forks: the child
  // then finds a new pool, which is not taken, and must give up too, since its workers' items are
  // lost.
  bool work(int thread) {
    for (int i = 0; i < threads_; ++i) {
      Share& share = shares_[(thread + i) % threads_];
      for (int item; (item = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;) {
        task_(closure_, item, thread);
        if (thread == 0 && (interrupted_after_item() || !taken_)) return false;
      }
    }
    return true;
  }

  void serve(int thread) {
    for (uint64_t seen = 0;;) {
      const auto idle = [&] { return job_of(gate_.load()) == seen; };
      if (!spin_while(idle, std::chrono::steady_clock::now() + kSpinTime)) {
        std::unique_lock<std::mutex> lock(mutex_);
        ++sleepers_;
        wake_.wait(lock, [&] { return !idle(); });
        --sleepers_;
      }
      uint64_t gate = gate_.load();
      while ((gate & kOpen) && !gate_.compare_exchange_weak(gate, gate + 1)) continue;
      seen = job_of(gate);
      if (!(gate & kOpen)) continue;
      if (thread < threads_) work(thread);
      gate_.fetch_sub(1, std::memory_order_release);
    }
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

  struct alignas(64) Share {
    std::atomic<int> next;
    int end;
  };

  alignas(64) std::atomic<uint64_t> gate_{0};
  Task task_ = nullptr;
  const void* closure_ = nullptr;
  int threads_ = 0;
  alignas(64) std::atomic<bool> taken_{false};
  std::atomic<int> sleepers_{0};
  int workers_ = 0;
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

void run_items(int threads, int items, Task task, const void* closure) {
  if (items == 1) return task(closure, 0, 0);
  threads = std::min({threads, items, kMaxThreads});
  if (threads > 1 && pool().try_take()) return pool().run(threads, items, task, closure);
  for (int item = 0; item < items; ++item) {
    task(closure, item, 0);
    if (interrupted_after_item()) fail_interrupted();
  }
}

}  // namespace pf::cpu
