// Checks every load and store of a kernel: for its bounds, for a race with another thread, and for
// a race with the kernel before it.
//
// g++ compiles the kernels with -fsanitize=thread, which makes each access call a function. These
// are those functions; ThreadSanitizer's own library, which knows nothing of blocks, is not linked.
#include <vector>

#include "emulator.h"

using namespace emulation;

// These symbols of the linker bound this library, which holds constants and variables such as
// threadIdx that a kernel may read.
extern "C" [[gnu::visibility("hidden")]] const char __ehdr_start[], _end[];

namespace {

// The clock ticks at each event that orders threads. Blocks run one after another, so the moment of
// an access also tells its kernel and its block.
uint64_t now = 0, kernel_start, block_start, last_barrier, last_warp_barrier[kMaxThreads / kWarp];

Shadow shared_shadow[kSharedBytes / 2];
Allocation shared{reinterpret_cast<unsigned char*>(pf_shared_memory), 0, shared_shadow};
// The running fiber's stack; it is empty between fibers. Each host thread has its own, since the
// launching code of a .cu file is instrumented too, and runs while another thread runs a kernel.
thread_local Allocation stack{};
bool waited[kMaxThreads];

// Two threads may store the same value in one place, as when a token is banned twice. So racing
// stores are a fault only if the value has changed when the thread pauses.
struct Overwrite {
  const uint16_t* place;
  uint16_t old;
};
std::vector<Overwrite> overwrites;

// Tells whether an earlier access is ordered before the running thread's. Two blocks never share
// their shared memory, and a shuffle or a vote orders no memory.
bool is_ordered(uint64_t stamp, bool in_shared) {
  const uint64_t moment = stamp / kMaxThreads, thread = stamp % kMaxThreads;
  if (moment < block_start) return in_shared || moment < kernel_start;
  return moment < last_barrier || thread == threadIdx.x ||
         (thread / kWarp == threadIdx.x / kWarp && moment < last_warp_barrier[thread / kWarp]);
}

[[noreturn]] void race(bool in_shared) {
  fault(in_shared ? "a race in shared memory" : "a race in device memory");
}

template <bool kWrite>
void note(const Allocation& memory, const void* pointer, size_t bytes) {
  const bool in_shared = &memory == &shared;
  const uint64_t stamp = now * kMaxThreads + threadIdx.x;
  const size_t offset = static_cast<const unsigned char*>(pointer) - memory.first;
  for (size_t at = offset / 2; at < (offset + bytes + 1) / 2; ++at) {
    Shadow& cell = memory.shadow[at];
    if (!is_ordered(cell.writer, in_shared)) {
      if (!kWrite) race(in_shared);
      const uint16_t* place = reinterpret_cast<const uint16_t*>(memory.first) + at;
      overwrites.push_back({place, *place});
    }
    const bool first_is_past = is_ordered(cell.readers[0], in_shared);
    if (kWrite) {
      if (!first_is_past || !is_ordered(cell.readers[1], in_shared)) race(in_shared);
      cell.writer = stamp;
    } else {
      // Two unordered readers are both kept, since the next writer can be only one of them.
      cell.readers[first_is_past ? 0 : 1] = stamp;
    }
  }
}

// A kernel lets its successor start before it waits itself, so any earlier kernel may still run.
Allocation& device_memory(const void* pointer, size_t bytes, bool write) {
  Allocation* memory = allocation_of(pointer, bytes);
  if (!memory) fault("out-of-bounds access: the address is in no device buffer");
  memory->computed |= write;
  if (memory->computed && !waited[threadIdx.x]) {
    fault("an access to what kernels write, before the wait for the predecessor");
  }
  return *memory;
}

template <bool kWrite>
void check(const void* pointer, size_t bytes) {
  if (stack.bytes == 0 || stack.holds(pointer, bytes)) return;
  if (pointer >= shared.first && pointer < shared.first + sizeof pf_shared_memory) {
    if (!shared.holds(pointer, bytes)) fault("out-of-bounds access to shared memory");
    return note<kWrite>(shared, pointer, bytes);
  }
  if (!kWrite && pointer >= __ehdr_start && pointer < _end) return;
  Allocation& memory = device_memory(pointer, bytes, kWrite);
  if (!kWrite) memory.loaded += bytes;
  note<kWrite>(memory, pointer, bytes);
}

}  // namespace

void emulation::start_kernel() { kernel_start = ++now; }

void emulation::start_block(size_t shared_bytes) {
  block_start = ++now;
  shared.bytes = shared_bytes;
  std::fill_n(waited, blockDim.x, false);
}

void emulation::pass_barrier() { last_barrier = ++now; }
void emulation::pass_warp_barrier(int warp) { last_warp_barrier[warp] = ++now; }

void emulation::enter_thread(unsigned char* first, size_t bytes) {
  stack = {first, bytes, nullptr};
}

void emulation::leave_thread(bool done) {
  stack = {};
  for (const Overwrite& o : overwrites) {
    if (*o.place != o.old) race(shared.holds(o.place, sizeof o.old));
  }
  overwrites.clear();
  if (done && !waited[threadIdx.x]) fault("a thread ended without the wait for the predecessor");
}

int64_t emulatedLoadedBytes(const void* pointer) { return allocation_of(pointer, 1)->loaded; }

void cudaGridDependencySynchronize() { waited[threadIdx.x] = true; }

// Threads switch only at barriers and exchanges, so a plain update is atomic.
int atomicAdd(int* address, int value) {
  device_memory(address, sizeof *address, true);
  return (*address += value) - value;
}

extern "C" {
void __tsan_init() {}
void __tsan_vptr_update(void*, void*) {}
void __tsan_read_range(void* pointer, size_t bytes) { check<false>(pointer, bytes); }
void __tsan_write_range(void* pointer, size_t bytes) { check<true>(pointer, bytes); }

#define PF_HOOKS(bytes)                                                    \
  void __tsan_read##bytes(void* pointer) { check<false>(pointer, bytes); } \
  void __tsan_write##bytes(void* pointer) { check<true>(pointer, bytes); }
PF_HOOKS(1)
PF_HOOKS(2)
PF_HOOKS(4)
PF_HOOKS(8)
PF_HOOKS(16)
}
