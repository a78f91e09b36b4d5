// NEON on 64-bit ARM: the intrinsics that vec.h builds on.
#pragma once

#include <arm_neon.h>

#include "cpu/half.h"

namespace pf::cpu::neon {

constexpr int kLanes = 4;
constexpr int kRegisters = 32;
using Vec = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

inline Vec splat(float x) { return vdupq_n_f32(x); }
inline Vec multiply_add(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }

inline Vec load(const Half* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from->bits)));
}

inline Vec load(const BFloat* from) { return Vec(vshll_n_u16(vld1_u16(&from->bits), 16)); }

inline void store(Half* to, Vec v) { vst1_u16(&to->bits, vreinterpret_u16_f16(vcvt_f16_f32(v))); }

inline Ints load_pairs(const int8_t* from) { return Ints(vmovl_s8(vld1_s8(from))); }

inline Ints look_up_bytes(Ints table, Ints indices) {
  return Ints(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
}

constexpr bool kHasVnni = false;

inline Ints add_pair_products(Ints a, Ints b, Ints c) {
  const int16x8_t x = int16x8_t(a), y = int16x8_t(b);
  return c + Ints(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
}

inline Ints add_quad_products(Ints a, Ints b, Ints c) {
  const int8x16_t x = int8x16_t(a), y = int8x16_t(b);
  const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)), vmull_high_s8(x, y));
  return Ints(vpadalq_s16(int32x4_t(c), pairs));
}

}  // namespace pf::cpu::neon
