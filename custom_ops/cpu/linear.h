// What the linear kernels for float and for 8-bit weights share.
#pragma once

#include <algorithm>

#include "cpu/vec.h"
#include "cpu/vector_kernels.h"

namespace pf::cpu::PF_ISA {

constexpr int kLine = 64;

// Prefetches the next block evenly while the tiles work through this one.
struct Ahead {
  const char* next;
  int64_t step;

  template <int kLines>
  void fetch() {
    PF_UNROLL
    for (int line = 0; line < kLines; ++line) __builtin_prefetch(next + line * kLine, 0, 2);
    next += step;
  }
};

// A row of the product's left side. It lies in `room` if there is a norm.
inline const float* normalized(const Linear& a, int row, float* room) {
  if (a.norm.kind == NormKind::kNone) return a.x[row];
  normalize({{a.x[row]}, {room}, 1, a.weight.in, a.norm}, {1, {}});
  return room;
}

// Writes one row's outputs for one panel. sum(column) gives the vector of sums from there on.
template <class Sum>
inline void finish_row(const Linear& a, int panel, float* y, Sum sum) {
  const int first = panel * kPanel, columns = std::min(kPanel, a.weight.out - first);
  for (int c = 0; c < columns; c += kLanes) {
    const int left = columns - c;
    Vec v = sum(c) * a.scale;
    if (a.bias) v += load_first(a.bias + first + c, left);
    v = activate(a.activation, v);
    if (a.cap > 0) v = soft_cap(v, a.cap);
    float* to = y + first + c;
    if (a.combine == Combine::kAdd) v += load_first(to, left);
    if (a.combine == Combine::kMultiply) v *= load_first(to, left);
    store_first(to, v, left);
  }
}

void linear_int8(const Linear& a, const Workshop& shop);

}  // namespace pf::cpu::PF_ISA
