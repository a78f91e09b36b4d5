// The kernels that exist once per instruction set.
#pragma once

#include <functional>

#include "core/kernels/kernels.h"

namespace pf::cpu {

// What a kernel may use besides its arguments.
struct Workspace {
  int threads;
  std::function<char*(int64_t bytes)> scratch;  // Aligned to 64 bytes; one request per kernel.

  // Sharing out work costs about a microsecond, the time of this many multiply-adds from memory.
  int threads_for(int64_t work) const { return work < 16384 ? 1 : threads; }
};

#define PF_DECLARE_VECTOR_KERNELS(isa)                \
  namespace isa {                                     \
  void normalize(const Normalize&, const Workspace&); \
  void rotate(const Rotate&, const Workspace&);       \
  void linear(const Linear&, const Workspace&);       \
  void attend(const Attend&, const Workspace&);       \
  void top_k(const TopK&, const Workspace&);          \
  void sample(const Sample&, const Workspace&);       \
  }

PF_DECLARE_VECTOR_KERNELS(portable)
PF_DECLARE_VECTOR_KERNELS(avx2)
PF_DECLARE_VECTOR_KERNELS(avx512)
PF_DECLARE_VECTOR_KERNELS(avx512_vnni)
PF_DECLARE_VECTOR_KERNELS(neon)

}  // namespace pf::cpu
