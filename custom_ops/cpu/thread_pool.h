// The process-wide workers. OpenMP is not used: Paddle loads two runtimes of it and sets
// OMP_NUM_THREADS=1, and an empty region costs a millisecond on busy cores.
#pragma once

#include <cstdint>
#include <type_traits>

namespace pf::cpu {

// The cores that this process may use, by its affinity and its cgroups' quotas.
int available_cores();

using Task = void (*)(const void* closure, int item, int thread, int previous);

// Memory that a later loop will read, in `parts` equal parts that its threads share out as items.
struct Upcoming {
  const void* data = nullptr;
  uint32_t part_bytes = 0, parts = 0;
};

void run_items(int threads, int items, Task task, const void* closure, const Upcoming& upcoming);

// Calls body(item, thread) for every item in [0, items), with thread in [0, threads). A body with a
// third parameter also gets the item that its thread ran last in this loop, or -1. Each thread
// starts on a contiguous share and then takes what others have left, so a worker that is asleep,
// descheduled or serving another caller delays nobody. A thread that has to wait prefetches its
// share of `upcoming`. If the call is interrupted, the remaining items are dropped, and this throws
// once every worker has left. `body` must not throw, so it may itself start only loops of one item,
// which are never interrupted.
template <class Body>
void parallel_for(int threads, int items, const Body& body, const Upcoming& upcoming = {}) {
  const Task task = [](const void* closure, int item, int thread, [[maybe_unused]] int previous) {
    const Body& own = *static_cast<const Body*>(closure);
    if constexpr (std::is_invocable_v<Body, int, int>) {
      own(item, thread);
    } else {
      own(item, thread, previous);
    }
  };
  run_items(threads, items, task, &body, upcoming);
}

}  // namespace pf::cpu
