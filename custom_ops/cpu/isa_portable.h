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

// Each byte of `indices`, from 0 to 15, picks one of the table's, whose first 16 bytes repeat.
inline Ints look_up_bytes(Ints table, Ints indices) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  return Ints(__builtin_shuffle(Bytes(table), Bytes(indices)));
}

constexpr bool kHasVnni = false;

// In each lane, c plus the dot product of the two int16 of a and those of b.
inline Ints add_pair_products(Ints a, Ints b, Ints c) {
  const auto low = [](Ints v) { return v << 16 >> 16; };
  return c + low(a) * low(b) + (a >> 16) * (b >> 16);
}

// In each lane, c plus the dot product of the four int8 of a and the four uint8 of b. Without VNNI
// those of b must be below 128, since two products are added in 16 bits.
inline Ints add_quad_products(Ints a, Ints b, Ints c) {
  using Shorts = int16_t __attribute__((vector_size(16)));
  const Shorts x = Shorts(a), y = Shorts(b);
  const Ints pairs = Ints((x << 8 >> 8) * (y & 0xff) + (x >> 8) * (y >> 8));
  return c + (pairs << 16 >> 16) + (pairs >> 16);
}

}  // namespace pf::cpu::portable
