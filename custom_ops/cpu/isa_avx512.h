// AVX-512: the intrinsics that vec.h builds on.
#pragma once

#include <immintrin.h>

#include "cpu/half.h"

namespace pf::cpu::avx512 {

constexpr int kLanes = 16;
constexpr int kRegisters = 32;
using Vec = float __attribute__((vector_size(64)));

inline Vec splat(float x) { return _mm512_set1_ps(x); }
inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

inline Vec load(const Half* from) {
  // The unmasked form trips g++ 12's warning about uninitialised values.
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

}  // namespace pf::cpu::avx512
