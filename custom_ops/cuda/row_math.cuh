// The norm before a product and the epilogue after it.
#pragma once

#include "cuda/device.cuh"

namespace pf::cuda {

// Normalises up to kRows rows. The whole block constructs it; `shared` is as for block_reduce.
template <int kRows>
struct Normalizer {
  float mean[kRows], scale[kRows];

  PF_DEVICE Normalizer(const Norm& norm, Rows x, int rows, int width, float* shared) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      mean[r] = 0;
      scale[r] = 1;
    }
    if (norm.kind == NormKind::kNone) return;
    float sums[kRows];
    if (norm.kind == NormKind::kLayer) {
      add_up<false>(sums, x, rows, width, shared);
#pragma unroll
      for (int r = 0; r < kRows; ++r) mean[r] = sums[r] / width;
    }
    add_up<true>(sums, x, rows, width, shared);
#pragma unroll
    for (int r = 0; r < kRows; ++r) scale[r] = rsqrtf(sums[r] / width + norm.epsilon);
  }

  PF_DEVICE float apply(int r, float x, float gain, float bias) const {
    return (x - mean[r]) * scale[r] * gain + bias;
  }

 private:
  template <bool kSquares>
  PF_DEVICE void add_up(float (&sums)[kRows], Rows x, int rows, int width, float* shared) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) sums[r] = 0;
    // A thread loads neighbouring columns together, so that the loads share an address register.
    constexpr int kAtOnce = 4;
#pragma unroll 1
    for (int first = kAtOnce * thread_index(); first < width; first += kAtOnce * thread_count()) {
#pragma unroll
      for (int u = 0; u < kAtOnce; ++u) {
        const int i = first + u;
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const float centred = (i < width && r < rows ? x[r][i] : mean[r]) - mean[r];
          sums[r] += kSquares ? centred * centred : centred;
        }
      }
    }
    block_reduce(sums, shared, Sum());
  }
};

PF_DEVICE float gain_at(const Norm& norm, int i) { return norm.gain ? norm.gain[i] : 1; }
PF_DEVICE float bias_at(const Norm& norm, int i) { return norm.bias ? norm.bias[i] : 0; }

PF_DEVICE float activate(Activation activation, float x) {
  switch (activation) {
    case Activation::kRelu:
      return x < 0 ? 0 : x;  // fmaxf would hide a NaN.
    case Activation::kGelu:
      return 0.5f * x * (1 + erff(0.70710678f * x));
    case Activation::kGeluTanh:
      return 0.5f * x * (1 + tanhf(0.79788456f * x * (1 + 0.044715f * x * x)));
    case Activation::kSilu:
      return x / (1 + expf(-x));
    default:
      return x;
  }
}

// An output's place and the operands of its epilogue, which are loaded before the sum is known.
struct Output {
  float* y = nullptr;
  float bias = 0, old = 0;

  PF_DEVICE void load(const Linear& a, int row, int column) {
    y = a.y[row] + column;
    if (a.bias) bias = a.bias[column];
    if (a.combine != Combine::kStore) old = *y;
  }

  PF_DEVICE void store(const Linear& a, float sum) const {
    const float value = activate(a.activation, sum * a.scale + bias);
    *y = combined(a.combine, old, soft_capped(value, a.cap));
  }
};

}  // namespace pf::cuda
