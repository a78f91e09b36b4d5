// The kernels that are compiled once per instruction set, from the *.isa.cc files.
#pragma once

#include <functional>

#include "core/kernels/attention.h"
#include "core/kernels/drafting.h"
#include "cpu/thread_pool.h"

namespace pf::cpu {

// Takes the outputs of a Linear while they are in the L1 cache, on any thread and in any order.
class OutputReader {
 public:
  // `y` holds one panel's columns of some rows.
  virtual void read(int thread, int first_row, int rows, int panel, Rows y) const = 0;

 protected:
  ~OutputReader() = default;
};

// The threads and the scratch memory that a kernel may use.
struct Workspace {
  int threads;
  std::function<char*(int64_t bytes)> scratch;  // Aligned to 64 bytes; one request per kernel.
  void (*linear_quantised)(const Linear&, const Workspace&) = nullptr;  // `linear` hands on to it.
  bool bfloat16_products = false;        // Whether the kernels may use bfloat16 dot products.
  Upcoming upcoming{};                   // The weights that will probably be read next.
  const OutputReader* reader = nullptr;  // If given, `linear` leaves its y alone.

  // Handing work to the pool costs about a microsecond, as do 16,384 multiply-adds from memory.
  int threads_for(int64_t work) const { return work < 16384 ? 1 : threads; }
};

#define PF_DECLARE_VECTOR_KERNELS(isa)                             \
  namespace isa {                                                  \
  void normalize(const Normalize&, const Workspace&);              \
  void rotate(const Rotate&, const Workspace&);                    \
  void linear(const Linear&, const Workspace&);                    \
  void linear_quantised(const Linear&, const Workspace&);          \
  void append(const Append&, const Workspace&);                    \
  void attend(const Attend&, const Workspace&);                    \
  void top_k(const TopK&, const Workspace&);                       \
  void linear_top_k(const Linear&, const TopK&, const Workspace&); \
  void sample(const Sample&, const Workspace&);                    \
  void quantise(const Quantise&, const Workspace&);                \
  void sketch(const Sketch&, const Workspace&);                    \
  void shortlist(const Shortlist&, const Workspace&);              \
  }

PF_DECLARE_VECTOR_KERNELS(portable)
PF_DECLARE_VECTOR_KERNELS(avx2)
PF_DECLARE_VECTOR_KERNELS(avx2_vnni)
PF_DECLARE_VECTOR_KERNELS(avx512)
PF_DECLARE_VECTOR_KERNELS(avx512_vnni)
PF_DECLARE_VECTOR_KERNELS(neon)

}  // namespace pf::cpu
