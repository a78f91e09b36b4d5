#pragma once

#include "cpu/half.h"

struct __nv_bfloat16 {
  pf::cpu::BFloat value;
};

inline float __bfloat162float(__nv_bfloat16 x) { return pf::cpu::widen(x.value); }

inline __nv_bfloat16 __float2bfloat16_rn(float x) {
  __nv_bfloat16 rounded;
  pf::cpu::narrow(x, rounded.value);
  return rounded;
}
