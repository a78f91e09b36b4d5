// The kernels that exist once per instruction set.
#pragma once

#include <functional>

#include "core/kernels/kernels.h"

namespace pf::cpu {

// What a kernel may use besides its arguments.
struct Workshop {
  int threads;
  std::function<char*(int64_t bytes)> scratch;  // Aligned to 64 bytes; one request per kernel.

  // Sharing out work costs about a microsecond, the time of this many multiply-adds from memory.
  int threads_for(int64_t work) const { return work < 16384 ? 1 : threads; }
};

#define PF_DECLARE_VECTOR_KERNELS(isa)               \
  namespace isa {                                    \
  void normalize(const Normalize&, const Workshop&); \
  void rotate(const Rotate&, const Workshop&);       \
  void linear(const Linear&, const Workshop&);       \
  void attend(const Attend&, const Workshop&);       \
  void top_k(const TopK&, const Workshop&);          \
  void sample(const Sample&, const Workshop&);       \
  }

PF_DECLARE_VECTOR_KERNELS(portable)
PF_DECLARE_VECTOR_KERNELS(avx2)
PF_DECLARE_VECTOR_KERNELS(avx512)
PF_DECLARE_VECTOR_KERNELS(avx512_vnni)
PF_DECLARE_VECTOR_KERNELS(neon)

}  // namespace pf::cpu
