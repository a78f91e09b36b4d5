// AVX2 with FMA and F16C, and with or without AVX-VNNI: the intrinsics that vec.h builds on.
#pragma once

#include <immintrin.h>

#include "cpu/half.h"

namespace pf::cpu::PF_ISA {

constexpr int kLanes = 8;
constexpr int kRegisters = 16;
using Vec = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

inline Vec splat(float x) { return _mm256_set1_ps(x); }
inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

inline Vec load(const Half* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

inline Vec load(const BFloat* from) {
  const __m128i narrow = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return Vec(_mm256_slli_epi32(_mm256_cvtepu16_epi32(narrow), 16));
}

inline void store(Half* to, Vec v) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

inline Ints load_pairs(const int8_t* from) {
  return Ints(_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}

inline Ints look_up_bytes(Ints table, Ints indices) {
  return Ints(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}

#ifdef __AVXVNNI__
constexpr bool kHasVnni = true;

inline Ints add_pair_products(Ints a, Ints b, Ints c) {
  return Ints(_mm256_dpwssd_avx_epi32(__m256i(c), __m256i(a), __m256i(b)));
}

inline Ints add_quad_products(Ints a, Ints b, Ints c) {
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(c), __m256i(b), __m256i(a)));
}
#else
constexpr bool kHasVnni = false;

inline Ints add_pair_products(Ints a, Ints b, Ints c) {
  c += Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  asm("" : "+x"(c));  // g++ would regroup a chain of these sums, and run out of registers.
  return c;
}

inline Ints add_quad_products(Ints a, Ints b, Ints c) {
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(b), __m256i(a));
  return add_pair_products(Ints(pairs), Ints{} + 0x10001, c);
}
#endif

}  // namespace pf::cpu::PF_ISA
