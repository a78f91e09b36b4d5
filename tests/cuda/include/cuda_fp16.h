#pragma once

#include "cpu/half.h"

struct __half {
  pf::cpu::Half value;
};

inline float __half2float(__half x) { return pf::cpu::widen(x.value); }

inline __half __float2half_rn(float x) {
  __half rounded;
  pf::cpu::narrow(x, rounded.value);
  return rounded;
}
