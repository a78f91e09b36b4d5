// The process-wide workers. OpenMP is not used: Paddle loads two runtimes of it and sets
// OMP_NUM_THREADS=1, and an empty region costs a millisecond on busy cores.
#pragma once

namespace pf::cpu {

// The cores that this process may use, by its affinity and its cgroups' quotas.
int available_cores();

using Task = void (*)(const void* closure, int item, int thread);

void run_items(int threads, int items, Task task, const void* closure);

// Calls body(item, thread) for every item in [0, items), with thread in [0, threads). Each thread
// starts on a contiguous share and then takes what others have left, so a worker that is asleep,
// descheduled or serving another caller delays nobody. If the call is interrupted, the remaining
// items are dropped, and this throws once every worker has left. `body` must not throw, so it may
// itself start only loops of one item, which are never interrupted.
template <class Body>
void parallel_for(int threads, int items, const Body& body) {
  const Task task = [](const void* closure, int item, int thread) {
    (*static_cast<const Body*>(closure))(item, thread);
  };
  run_items(threads, items, task, &body);
}

}  // namespace pf::cpu
