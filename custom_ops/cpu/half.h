// Scalar conversions between float32 and the two 16-bit float formats.
#pragma once

#include <cstdint>
#include <cstring>

#include "include/paddle_fast.h"

namespace pf::cpu {

struct Half {
  uint16_t bits;
};

struct BFloat {
  uint16_t bits;
};

template <class To, class From>
inline To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline float widen(float x) { return x; }
inline float widen(BFloat x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

inline float widen(Half x) {
  const uint32_t sign = (x.bits & 0x8000u) << 16, magnitude = x.bits & 0x7fffu;
  // Scaling by the difference of the exponent biases also normalises subnormals.
  const uint32_t wide = magnitude >= 0x7c00
                            ? magnitude << 13 | 0x7f800000
                            : bit_cast<uint32_t>(bit_cast<float>(magnitude << 13) * 0x1p112f);
  return bit_cast<float>(sign | wide);
}

inline void narrow(float x, float& to) { to = x; }

inline void narrow(float x, BFloat& to) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  to.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline void narrow(float x, Half& to) {
  const uint32_t bits = bit_cast<uint32_t>(x), magnitude = bits & 0x7fffffff;
  const float size = bit_cast<float>(magnitude);
  uint32_t small;
  if (!(size < 65520)) {
    small = x != x ? 0x7e00 : 0x7c00;
  } else if (size < 0x1p-14f) {
    // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the sum does the rounding.
    small = bit_cast<uint32_t>(size + 0.5f) - bit_cast<uint32_t>(0.5f);
  } else {
    small = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  }
  to.bits = (bits >> 16 & 0x8000) | small;
}

// Calls body with a value of the C++ type of a float dtype.
template <class Body>
inline void with_type(int dtype, Body body) {
  if (dtype == PF_FLOAT16) return body(Half{});
  if (dtype == PF_BFLOAT16) return body(BFloat{});
  body(float{});
}

}  // namespace pf::cpu
