// Any processor: what vec.h builds on, without intrinsics.
#pragma once

#include "cpu/half.h"

namespace pf::cpu::portable {

constexpr int kLanes = 4;
constexpr int kRegisters = 16;
using Vec = float __attribute__((vector_size(16)));

inline Vec splat(float x) { return Vec{x, x, x, x}; }
inline Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }

inline Vec load(const Half* from) {
  return Vec{widen(from[0]), widen(from[1]), widen(from[2]), widen(from[3])};
}

}  // namespace pf::cpu::portable
