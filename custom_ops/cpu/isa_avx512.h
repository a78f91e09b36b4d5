// AVX-512 F and BW, with or without VNNI: the intrinsics that vec.h builds on.
#pragma once

#include <immintrin.h>

#include "cpu/half.h"

namespace pf::cpu::PF_ISA {

constexpr int kLanes = 16;
constexpr int kRegisters = 32;
using Vec = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

inline Vec splat(float x) { return _mm512_set1_ps(x); }
inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

inline Vec load(const Half* from) {
  // The unmasked form trips g++ 12's warning about uninitialised values.
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

inline Vec load(const BFloat* from) {
  const __m256i narrow = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  return Vec(Ints(_mm512_maskz_cvtepu16_epi32(0xffff, narrow)) << 16);
}

inline void store(Half* to, Vec v) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
}

inline Ints load_pairs(const int8_t* from) {
  return Ints(_mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from))));
}

inline Ints look_up_bytes(Ints table, Ints indices) {
  return Ints(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}

#ifdef __AVX512VNNI__
constexpr bool kHasVnni = true;

inline Ints add_pair_products(Ints a, Ints b, Ints c) {
  return Ints(_mm512_dpwssd_epi32(__m512i(c), __m512i(a), __m512i(b)));
}

inline Ints add_quad_products(Ints a, Ints b, Ints c) {
  return Ints(_mm512_dpbusd_epi32(__m512i(c), __m512i(b), __m512i(a)));
}
#else
constexpr bool kHasVnni = false;

inline Ints add_pair_products(Ints a, Ints b, Ints c) {
  c += Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
  asm("" : "+v"(c));  // g++ would regroup a chain of these sums, and run out of registers.
  return c;
}

inline Ints add_quad_products(Ints a, Ints b, Ints c) {
  const __m512i pairs = _mm512_maddubs_epi16(__m512i(b), __m512i(a));
  return add_pair_products(Ints(pairs), Ints{} + 0x10001, c);
}
#endif

#ifdef __AVX512BF16__
#define PF_BFLOAT16_PRODUCTS

// In each lane, c plus the dot product of the two bfloat16 of a and those of b.
inline Vec add_bfloat16_products(Vec a, Vec b, Vec c) {
  return _mm512_dpbf16_ps(c, __m512bh(a), __m512bh(b));
}

// The lanes of `first` and then of `second`, each rounded to nearest even.
inline Vec round_to_bfloat16(Vec first, Vec second) {
  return Vec(_mm512_cvtne2ps_pbh(second, first));
}

// Pairs 2 * kLanes elements of a with those of b. Of every eight, two[0] gets the first four.
inline void interleave(const BFloat* a, const BFloat* b, Vec* two) {
  const __m512i upper = _mm512_loadu_si512(a), lower = _mm512_loadu_si512(b);
  two[0] = Vec(_mm512_unpacklo_epi16(upper, lower));
  two[1] = Vec(_mm512_unpackhi_epi16(upper, lower));
}
#endif

}  // namespace pf::cpu::PF_ISA
