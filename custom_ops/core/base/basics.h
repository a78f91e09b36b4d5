// Helpers that compile both for the host and, as PF_SHARED functions, for a GPU.
#pragma once

#include <cstdint>

#include "include/paddle_fast.h"

#ifdef __CUDACC__
#define PF_SHARED __host__ __device__ inline
#else
#define PF_SHARED inline
#endif

namespace pf {

constexpr float kInfinity = __builtin_huge_valf();
constexpr int kCacheLine = 64;

template <class Integer>
PF_SHARED constexpr Integer ceil_div(Integer value, int divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Integer>
PF_SHARED constexpr Integer round_up(Integer value, int multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace pf
