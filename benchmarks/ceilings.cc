// What this machine can do at best, with the core's own instructions and nothing else to do.
//
// ceilings THREADS BYTES...  prints float and then integer multiply-adds per second, and the
// seconds that one read of so many bytes takes.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <string>
#include <thread>
#include <vector>

#include "cpu/vec.h"

using namespace pf::cpu::PF_ISA;

namespace {

constexpr int kChains = 12, kRounds = 4'000'000;

// The shortest of several runs of body(thread) on all threads.
template <class Body>
double seconds(int threads, Body body) {
  std::chrono::duration<double> best{1e9};
  for (int run = 0; run < 8; ++run) {
    const auto started = std::chrono::steady_clock::now();
    std::vector<std::thread> workers;
    for (int t = 0; t < threads; ++t) workers.emplace_back(body, t);
    for (std::thread& worker : workers) worker.join();
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - started);
  }
  return best.count();
}

// Vector operations per second, in independent chains.
template <class V, class Operation>
double rate(int threads, Operation operation) {
  const auto body = [&](int) {
    volatile V source{}, sink;
    V totals[kChains];
    for (V& total : totals) total = source;
    const V factor = source;
    for (int round = 0; round < kRounds; ++round) {
      PF_UNROLL
      for (V& total : totals) total = operation(source, factor, total);
    }
    for (const V& total : totals) sink = total;
    (void)sink;
  };
  return double{kChains} * kRounds * threads / seconds(threads, body);
}

// Each thread reads its part in kStreams runs side by side, and prefetches kAhead bytes ahead.
template <int kStreams, int kAhead>
double read_seconds(int threads, int64_t bytes) {
  const int passes = std::max<int64_t>(1, (1 << 30) / bytes);
  auto* memory = static_cast<char*>(
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  madvise(memory, bytes, MADV_HUGEPAGE);
  std::fill_n(memory, bytes, 1);
  const double total = seconds(threads, [&](int thread) {
    const int64_t run = bytes / threads / kStreams;
    const char* first = memory + run * kStreams * thread;
    for (int pass = 0; pass < passes; ++pass) {
      for (int64_t line = 0; line < run; line += 64) {
        for (int stream = 0; stream < kStreams; ++stream) {
          const char* at = first + stream * run + line;
          if (kAhead) __builtin_prefetch(at + kAhead, 0, 2);
          (void)*static_cast<const volatile char*>(at);
        }
      }
    }
  });
  munmap(memory, bytes);
  return total / passes;
}

}  // namespace

int main(int count, char** arguments) {
  const int threads = std::stoi(arguments[1]);
  const auto floats = [](Vec a, Vec b, Vec c) { return multiply_add(a, b, c); };
  const auto pairs = [](Ints a, Ints b, Ints c) { return add_pair_products(a, b, c); };
  std::printf("%g %g", kLanes * rate<Vec>(threads, floats),
              2 * kLanes * rate<Ints>(threads, pairs));
  for (int i = 2; i < count; ++i) {
    // The fastest way to read differs by processor. The core's kernels prefetch one or two runs.
    const int64_t bytes = std::stoll(arguments[i]);
    std::printf(" %g",
                std::min({read_seconds<6, 0>(threads, bytes), read_seconds<1, 4096>(threads, bytes),
                          read_seconds<2, 4096>(threads, bytes)}));
  }
}
