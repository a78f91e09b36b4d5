// Runs a grid: blocks one after another, and a fiber for each thread of a block.
//
// A fiber runs until it must wait. Blocks and warps go in shuffled order, and a warp runs as far
// ahead of the others as its barriers let it, so a missing barrier reads poison or stale values.
#include <sys/mman.h>
#include <ucontext.h>

#include <memory>
#include <numeric>
#include <random>
#include <vector>

#include "emulator.h"

using namespace emulation;

dim3 threadIdx, blockIdx, blockDim, gridDim;
decltype(pf_shared_memory) pf_shared_memory;

namespace {

constexpr size_t kStackBytes = 64 << 10;

enum class State { kReady, kAtExchange, kAtWarpBarrier, kAtBarrier, kDone };

// ucontext starts a fiber; later switches are jumps, which spare its system call for the signal
// mask.
struct Fiber {
  void* place[5];
  unsigned char* stack = nullptr;  // It is null until the fiber has started.
  State state;
  uint64_t sent, received;
  int source_lane;
};

Fiber fibers[kMaxThreads];
void* scheduler[5];
const Kernel* current_kernel;
std::minstd_rand shuffler;

[[gnu::noipa]] void jump(void** place) { __builtin_longjmp(place, 1); }

[[gnu::noipa]] void pause_as(State state) {
  Fiber& self = fibers[threadIdx.x];
  self.state = state;
  leave_thread(state == State::kDone);
  if (__builtin_setjmp(self.place) == 0) jump(scheduler);
  enter_thread(fibers[threadIdx.x].stack, kStackBytes);
}

void fiber_main() {
  enter_thread(fibers[threadIdx.x].stack, kStackBytes);
  for (;;) {
    current_kernel->run();
    pause_as(State::kDone);
  }
}

[[gnu::noipa]] void start(int thread) {
  ucontext_t context;
  getcontext(&context);
  auto* stack = static_cast<unsigned char*>(
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  mprotect(stack, 4096, PROT_NONE);
  // The stacks are staggered, since otherwise their tops would share a few cache sets.
  context.uc_stack = {stack, 0, kStackBytes - thread % 64 * 64};
  makecontext(&context, fiber_main, 0);
  fibers[thread].stack = stack;
  setcontext(&context);
}

[[gnu::noipa]] void resume(int thread) {
  threadIdx.x = thread;
  if (__builtin_setjmp(scheduler) != 0) return;
  if (!fibers[thread].stack) start(thread);
  jump(fibers[thread].place);
}

// Runs a warp until all its lanes are at a block's barrier or done.
void run_warp(int first) {
  const int lanes = std::min<int>(kWarp, blockDim.x - first);
  Fiber* warp = fibers + first;
  for (;;) {
    // An odd multiplier and an offset permute the lanes.
    const unsigned bits = shuffler(), step = bits >> 8 | 1;
    int exchanging = 0, syncing = 0;
    for (unsigned i = 0; i < kWarp; ++i) {
      const int lane = (i * step + bits) % kWarp;
      if (lane >= lanes || warp[lane].state != State::kReady) continue;
      resume(first + lane);
      exchanging += warp[lane].state == State::kAtExchange;
      syncing += warp[lane].state == State::kAtWarpBarrier;
    }
    if (exchanging + syncing == 0) return;
    if (std::max(exchanging, syncing) < kWarp) fault("some lanes of a warp missed an exchange");
    if (syncing) pass_warp_barrier(first / kWarp);
    for (int lane = 0; lane < kWarp; ++lane) {
      warp[lane].received = warp[warp[lane].source_lane].sent;
      warp[lane].state = State::kReady;
    }
  }
}

std::vector<int> shuffled(int count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), shuffler);
  return order;
}

void run_block(size_t shared_bytes) {
  memset(pf_shared_memory, 0xff, shared_bytes);
  start_block(shared_bytes);
  Fiber* const end = fibers + blockDim.x;
  for (size_t waiting = blockDim.x; waiting > 0;) {
    if (waiting < blockDim.x) fault("some threads of a block missed a barrier");
    pass_barrier();
    for (Fiber* fiber = fibers; fiber != end; ++fiber) fiber->state = State::kReady;
    for (int warp : shuffled((blockDim.x + kWarp - 1) / kWarp)) run_warp(warp * kWarp);
    waiting = std::count_if(fibers, end, [](Fiber& f) { return f.state == State::kAtBarrier; });
  }
}

void run_grid(const cudaLaunchConfig_t& config, const Kernel& kernel) {
  const dim3 blocks = gridDim = config.gridDim;
  blockDim = config.blockDim;
  current_kernel = &kernel;
  start_kernel();
  for (int block : shuffled(blocks.x * blocks.y * blocks.z)) {
    blockIdx = {block % blocks.x, block / blocks.x % blocks.y, block / blocks.x / blocks.y};
    run_block(config.dynamicSmemBytes);
  }
}

}  // namespace

void __syncthreads() { pause_as(State::kAtBarrier); }
void __syncwarp() { pause_as(State::kAtWarpBarrier); }

unsigned __ballot_sync(unsigned mask, int predicate) {
  unsigned votes = unsigned{predicate != 0} << threadIdx.x % kWarp;
  for (int other = 1; other < kWarp; other *= 2) votes |= __shfl_xor_sync(mask, votes, other);
  return votes;
}

uint64_t emulation::exchange(unsigned mask, uint64_t bits, int lane) {
  if (mask != 0xffffffffu || lane < 0 || lane >= kWarp)
    fault("an exchange must span one whole warp");
  Fiber& self = fibers[threadIdx.x];
  self.sent = bits;
  self.source_lane = lane;
  pause_as(State::kAtExchange);
  return self.received;
}

cudaError_t emulation::launch(const cudaLaunchConfig_t& config, const Kernel* made) {
  const std::shared_ptr<const Kernel> kernel(made);
  const dim3 blocks = config.gridDim, threads = config.blockDim;
  const auto within = [](unsigned size, unsigned most) { return size >= 1 && size <= most; };
  if (!within(blocks.x, INT32_MAX) || !within(blocks.y, 65535) || !within(blocks.z, 65535) ||
      !within(threads.x, kMaxThreads) || threads.y != 1 || threads.z != 1 ||
      config.dynamicSmemBytes > kSharedBytes) {
    return cudaErrorInvalidConfiguration;
  }
  enqueue_launch(config.stream, [=] { run_grid(config, *kernel); });
  return cudaSuccess;
}
