// Any processor: what vec.h builds on, without intrinsics.
#pragma once

#include "cpu/half.h"

namespace pf::cpu::portable {

constexpr int kLanes = 4;
constexpr int kRegisters = 16;
using Vec = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

inline Vec splat(float x) { return Vec{x, x, x, x}; }
inline Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }

template <class Narrow>
inline Vec load(const Narrow* from) {
  return Vec{widen(from[0]), widen(from[1]), widen(from[2]), widen(from[3])};
}

inline void store(Half* to, Vec v) {
  for (int i = 0; i < kLanes; ++i) narrow(v[i], to[i]);
}

// 2 * kLanes values, as two int16 in each lane.
inline Ints load_pairs(const int8_t* from) {
  int16_t wide[2 * kLanes];
  for (int i = 0; i < 2 * kLanes; ++i) wide[i] = from[i];
  return bit_cast<Ints>(wide);
}

// In each lane, c plus the dot product of the two int16 of a and those of b.
inline Ints add_pair_products(Ints a, Ints b, Ints c) {
  const auto low = [](Ints v) { return v << 16 >> 16; };
  return c + low(a) * low(b) + (a >> 16) * (b >> 16);
}

}  // namespace pf::cpu::portable
