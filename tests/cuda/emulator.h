// What the parts of the emulator ask of each other. The back end sees none of it.
#pragma once

#include <cuda_runtime.h>

#include <mutex>

namespace emulation {

constexpr int kDevices = 2, kWarp = 32, kMaxThreads = 1024;
constexpr size_t kSharedBytes = 48 << 10;

// Prints the message and ends the test process.
[[noreturn]] void fault(const char* message);

// ---- runtime.cc

// Held by each function of the runtime: the devices run on whichever thread waits for them.
using Lock = std::lock_guard<std::recursive_mutex>;
std::recursive_mutex& mutex();

// Returns this thread's device or, while work runs, the device of the work's stream.
int current_device();

// Runs `work` in stream order, when the host waits for it; or records it, during a capture.
void enqueue(cudaStream_t stream, std::function<void()> work);
// Enqueues a kernel, whose stream must belong to the current device.
void enqueue_launch(cudaStream_t stream, std::function<void()> work);
// Runs what the streams of a device hold, without counting that as a wait.
void run_all(int device);
bool is_recording(cudaStream_t stream);
int capability();

// ---- memory.cc

// The last accesses to two bytes. Each is a stamp: the time in accesses.cc, and a thread's index.
struct Shadow {
  uint64_t writer, readers[2];
};

struct Allocation {
  unsigned char* first;
  size_t bytes;
  Shadow* shadow;
  bool computed = false;  // A kernel or cuBLAS has written to it.
  int64_t loaded = 0;     // Bytes that kernels have read.

  bool holds(const void* pointer, size_t count) const {
    const size_t offset = reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(first);
    return offset <= bytes && count <= bytes - offset;
  }
};

// Returns null unless the bytes lie within one allocation of the current device or of the host.
Allocation* allocation_of(const void* pointer, size_t bytes);

// Device memory can be touched only while `work` runs.
void as_device(const std::function<void()>& work);

// ---- accesses.cc, which threads.cc tells what orders the threads

void start_kernel();
void start_block(size_t shared_bytes);
void pass_barrier();
void pass_warp_barrier(int warp);
void enter_thread(unsigned char* stack, size_t stack_bytes);
void leave_thread(bool done);

}  // namespace emulation

// The array is twice the largest size, so that an access beyond that size is still recognised.
extern uint4 pf_shared_memory[2 * emulation::kSharedBytes / sizeof(uint4)];
