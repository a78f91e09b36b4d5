// Vector arithmetic for the files that are compiled once per instruction set. The build defines
// PF_ISA, the set's namespace, and PF_ISA_HEADER, its header.
#pragma once

#include <utility>

#include "core/kernels/kernels.h"

#include PF_ISA_HEADER

#define PF_UNROLL _Pragma("GCC unroll 32")

namespace pf::cpu::PF_ISA {

using Bits = uint32_t __attribute__((vector_size(sizeof(Vec))));

inline Vec load(const float* from) {
  Vec v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

inline void store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }

// Loads the first min(count, kLanes) elements, and sets the other lanes to `fill`.
inline Vec load_first(const float* from, int count, float fill = 0) {
  if (count >= kLanes) return load(from);
  Vec v = splat(fill);
  std::memcpy(&v, from, count * sizeof(float));
  return v;
}

inline void store_first(float* to, Vec v, int count) {
  if (count >= kLanes) return store(to, v);
  std::memcpy(to, &v, count * sizeof(float));
}

template <class Index, uint32_t... kLane>
constexpr Bits lane_indices(Index index, std::integer_sequence<uint32_t, kLane...>) {
  return Bits{index(kLane)...};
}

// Lane i of the result is lane index(i) of a followed by b.
template <class Index>
inline Vec shuffle(Vec a, Vec b, Index index) {
  return __builtin_shuffle(a, b,
                           lane_indices(index, std::make_integer_sequence<uint32_t, kLanes>()));
}

// Returns b where either side is NaN, so a NaN in b is never hidden.
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }

template <uint32_t kHalf = kLanes / 2, class Merge>
inline float fold(Vec v, Merge merge) {
  v = merge(v, shuffle(v, v, [](uint32_t i) { return i ^ kHalf; }));
  if constexpr (kHalf > 1) return fold<kHalf / 2>(v, merge);
  return v[0];
}

inline float sum_of(Vec v) {
  return fold(v, [](Vec a, Vec b) { return a + b; });
}

inline float max_of(Vec v) { return fold(v, max); }

// The result is within 2 ulp, exactly 0 below -87, and capped at e^88. NaN stays NaN.
inline Vec exp(Vec x) {
  const Vec capped = x > 88 ? splat(88) : x;
  // Adding 1.5 * 2^23 rounds to an integer and leaves that integer in the low bits.
  const Vec shifted = multiply_add(capped, splat(1.44269504f), splat(0x1.8p23f));
  const Vec n = shifted - 0x1.8p23f;
  // ln 2 in two parts; the first is short enough that n times it is exact.
  Vec r = multiply_add(n, splat(-0.693359375f), capped);
  r = multiply_add(n, splat(2.12194440e-4f), r);
  Vec series = splat(1.0f / 5040);
  PF_UNROLL
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = multiply_add(series, r, splat(term));
  }
  const Vec power = bit_cast<Vec>((bit_cast<Bits>(shifted) + 127) << 23);
  return x < -87 ? splat(0) : series * power;
}

// e^x for x <= 0, in two thirds of the work of exp: a softmax needs small weights less exactly. The
// result is within 2e-7 of the truth, exactly 1 at 0, and exactly 0 below -87. NaN stays NaN.
inline Vec softmax_weight(Vec x) {
  constexpr float kLog2E = 1.44269504f, kRounder = 0x1.8p23f + 127;  // 127 is the exponent's bias.
  const Vec shifted = multiply_add(x, splat(kLog2E), splat(kRounder));
  const Vec fraction = multiply_add(x, splat(kLog2E), kRounder - shifted);
  // The polynomial with the least relative error from 2^fraction, between -1/2 and 1/2.
  Vec power = splat(0.00132647272f);
  PF_UNROLL
  for (float term : {0.00967151281f, 0.0555073374f, 0.240222421f, 0.693146978f, 1.0f}) {
    power = multiply_add(power, fraction, splat(term));
  }
  return x < -87 ? splat(0) : power * Vec(Bits(shifted) << 23);
}

// The normal distribution's tail is Abramowitz and Stegun 7.1.26, with an error below 1e-7.
inline Vec gelu(Vec x) {
  const Vec z = max(-x, x) * 0.70710678f;
  const Vec t = 1 / multiply_add(z, splat(0.3275911f), splat(1));
  Vec series = splat(1.061405429f);
  PF_UNROLL
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = multiply_add(series, t, splat(term));
  }
  const Vec tail = 0.5f * t * series * exp(-z * z);
  return x * (x < 0 ? tail : 1 - tail);
}

// Calls body with the activation as a function of a vector, unless it is kNone.
template <class Body>
__attribute__((always_inline)) inline void with_activation(Activation activation, Body body) {
  switch (activation) {
    case Activation::kRelu:
      return body([](Vec x) { return max(splat(0), x); });
    case Activation::kGelu:
      return body([](Vec x) { return gelu(x); });
    case Activation::kGeluTanh:  // (1 + tanh u) / 2 is the sigmoid of 2u.
      return body([](Vec x) {
        return x / (1 + exp(-1.59576912f * x * multiply_add(x * x, splat(0.044715f), splat(1))));
      });
    case Activation::kSilu:
      return body([](Vec x) { return x / (1 + exp(-x)); });
    case Activation::kNone:
      return;
  }
}

// cap * tanh(x / cap). Near zero the quotient of exponentials would cancel, so a series is used.
inline Vec soft_cap(Vec x, float cap) {
  const Vec z = x / cap, square = z * z;
  Vec series = splat(62.0f / 2835);
  PF_UNROLL
  for (float term : {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) {
    series = multiply_add(series, square, splat(term));
  }
  return square < 0.09f ? x * series : cap * (1 - 2 / (1 + exp(2 * z)));
}

// x[i] = e^(x[i] - largest). Returns their sum.
inline float exponentiate(float* x, int count, float largest) {
  Vec total{};
  for (int i = 0; i < count; i += kLanes) {
    const Vec e = exp(load_first(x + i, count - i, -kInfinity) - largest);
    store_first(x + i, e, count - i);
    total += e;
  }
  return sum_of(total);
}

inline float largest_of(const float* x, int count) {
  Vec largest = splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes) {
    largest = max(load_first(x + i, count - i, -kInfinity), largest);
  }
  return max_of(largest);
}

}  // namespace pf::cpu::PF_ISA
