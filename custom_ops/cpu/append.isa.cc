// The append kernel: rounds a pass's keys and values to the cache's type, and stores them.
#include "cpu/thread_pool.h"
#include "cpu/vec.h"
#include "cpu/vector_kernels.h"

namespace pf::cpu::PF_ISA {
namespace {

void write_chunk(const KeyValues&, const float* from, float* to, int size) {
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) store(to + i, load(from + i));
  for (; i < size; ++i) to[i] = from[i];
}

void write_chunk(const KeyValues& cache, const float* from, Half* to, int size) {
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    const Vec x = load(from + i);
    store(to + i, max(-x, x) < cache.overflow() ? x : splat(NAN));
  }
  for (; i < size; ++i) narrow(cache.storable(from[i]), to[i]);
}

// The loop is plain integer arithmetic, which the compiler turns into vector code.
void write_chunk(const KeyValues& cache, const float* from, BFloat* to, int size) {
  const uint32_t overflow = bit_cast<uint32_t>(cache.overflow());
  for (int i = 0; i < size; ++i) {
    const uint32_t bits = bit_cast<uint32_t>(from[i]);
    to[i].bits = (bits & 0x7fffffff) < overflow ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
  }
}

template <class T>
void write_row(const Append& a, const Plane& plane, const float* from, int row) {
  const int slot = a.slots.find(a.sequence[row], a.position[row]);
  const int64_t start = plane.start(slot, 0, a.position[row]), stride = plane.head_stride(slot);
  for (int head = 0; head < a.cache.heads; ++head) {
    T* to = static_cast<T*>(plane.data) + start + head * stride;
    for (int i = 0; i < a.cache.head_size; i += plane.chunk) {
      write_chunk(a.cache, from, to, plane.chunk);
      from += plane.chunk;
      to += plane.chunk_stride;
    }
  }
}

}  // namespace

void append(const Append& a, const Workspace& workspace) {
  const int threads =
      workspace.threads_for(int64_t{2} * a.rows * a.cache.heads * a.cache.head_size);
  with_type(a.cache.dtype, [&](auto type) {
    parallel_for(threads, a.rows, [&](int row, int) {
      if (a.sequence[row] < 0) return;
      write_row<decltype(type)>(a, a.cache.keys, a.keys[row], row);
      write_row<decltype(type)>(a, a.cache.values, a.values[row], row);
    });
  });
}

}  // namespace pf::cpu::PF_ISA
