// What the CUDA kernels share: thread indices, conversions, reductions, and early starts.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "core/kernels/kernels.h"

#define PF_DEVICE __device__ __forceinline__

// All shared memory is dynamic, sized by the launch.
extern __shared__ uint4 pf_shared_memory[];

namespace pf::cuda {

constexpr int kWarp = 32;
constexpr int kMaxThreads = 1024;

template <class T>
PF_DEVICE T* shared_memory() {
  return reinterpret_cast<T*>(pf_shared_memory);
}

// From compute capability 9.0 a kernel starts while its predecessor still runs. Until it has
// called wait_for_predecessor it may read weights and nothing else, and every kernel must call it.
#if __CUDA_ARCH__ >= 900
PF_DEVICE void let_successor_start() { cudaTriggerProgrammaticLaunchCompletion(); }
PF_DEVICE void wait_for_predecessor() { cudaGridDependencySynchronize(); }
#else
PF_DEVICE void let_successor_start() {}
PF_DEVICE void wait_for_predecessor() {}
#endif

// A kernel that reads no weights early calls this first.
PF_DEVICE void begin_kernel() {
  let_successor_start();
  wait_for_predecessor();
}

PF_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
PF_DEVICE int thread_count() { return static_cast<int>(blockDim.x); }
PF_DEVICE int lane_index() { return thread_index() % kWarp; }
PF_DEVICE int warp_index() { return thread_index() / kWarp; }

PF_DEVICE float widen(float x) { return x; }
PF_DEVICE float widen(__half x) { return __half2float(x); }
PF_DEVICE float widen(__nv_bfloat16 x) { return __bfloat162float(x); }
PF_DEVICE void narrow(float x, float& to) { to = x; }
PF_DEVICE void narrow(float x, __half& to) { to = __float2half_rn(x); }
PF_DEVICE void narrow(float x, __nv_bfloat16& to) { to = __float2bfloat16_rn(x); }

// Calls body with a value of the C++ type of a float dtype.
template <class Body>
void with_type(int dtype, Body body) {
  if (dtype == PF_FLOAT16) return body(__half());
  if (dtype == PF_BFLOAT16) return body(__nv_bfloat16());
  body(float());
}

struct Sum {
  PF_DEVICE float operator()(float a, float b) const { return a + b; }
};

struct Max {
  PF_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  PF_DEVICE uint64_t operator()(uint64_t a, uint64_t b) const { return a > b ? a : b; }
};

template <class T>
PF_DEVICE T from_lane(T value, int lane) {
  return __shfl_sync(0xffffffffu, value, lane);
}

template <class T>
PF_DEVICE T from_lane_xor(T value, int mask) {
  return __shfl_xor_sync(0xffffffffu, value, mask);
}

// Merges one value from each lane of the warp. Every lane gets the result.
template <class T, class Merge>
PF_DEVICE T warp_reduce(T value, Merge merge) {
#pragma unroll
  for (int mask = kWarp / 2; mask > 0; mask /= 2) value = merge(value, from_lane_xor(value, mask));
  return value;
}

// Merges each of the values across a block of whole warps, and every thread gets the results.
// `shared` is kCount * kWarp floats of shared memory, which are free again on return.
template <int kCount, class Merge>
PF_DEVICE void block_reduce(float (&values)[kCount], float* shared, Merge merge) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values[i] = warp_reduce(values[i], merge);
    if (lane_index() == 0) shared[warp_index() * kCount + i] = values[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = shared[i];
  for (int warp = 1; warp < thread_count() / kWarp; ++warp) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = merge(values[i], shared[warp * kCount + i]);
  }
  __syncthreads();
}

template <class Merge>
PF_DEVICE float block_reduce(float value, float* shared, Merge merge) {
  float values[] = {value};
  block_reduce(values, shared, merge);
  return values[0];
}

}  // namespace pf::cuda
