// The linear kernel for many rows: cuBLAS, between a kernel that normalises and narrows its input
// and one that applies the epilogue.
#include "core/tensor.h"
#include "cuda/blas.h"
#include "cuda/row_math.cuh"

namespace pf::cuda {
namespace {

// A block per row. With `unscale`, the row is first divided by the power of two that brings its
// largest element just under 2^15: T5's activations go past float16's range.
template <class T>
__global__ void stage(const Linear a, T* staged, int64_t stride, float* unscale) {
  take_turn();
  const int width = a.weight.in;
  const float* x = a.x[blockIdx.x];
  const Normalizer<1> normalizer(a.norm, {a.x[blockIdx.x], 0}, 1, width, shared_memory<float>());
  int exponent = 0;
  if (unscale) {
    float largest = 0;
#pragma unroll 4
    for (int i = thread_index(); i < width; i += thread_count()) {
      largest = fmaxf(largest, fabsf(x[i]));
    }
    frexpf(block_reduce(largest, shared_memory<float>(), Max()), &exponent);
    exponent = max(exponent - 15, -100);
    if (thread_index() == 0) unscale[blockIdx.x] = ldexpf(1.0f, exponent);
  }
  const float scale = ldexpf(1.0f, -exponent);
#pragma unroll 4
  for (int i = thread_index(); i < width; i += thread_count()) {
    const float value = normalizer.apply(0, x[i], gain_at(a.norm, i), bias_at(a.norm, i));
    narrow(value * scale, staged[blockIdx.x * stride + i]);
  }
}

__global__ void finish(const Linear a, const Rows sums, const float* unscale) {
  take_turn();
  const int row = blockIdx.x;
  const float factor = unscale ? unscale[row] : 1;
  for (int column = blockIdx.y * thread_count() + thread_index(); column < a.weight.out;
       column += gridDim.y * thread_count()) {
    Output output;
    output.load(a, row, column);
    output.store(a, sums[row][column] * factor);
  }
}

}  // namespace

void linear_of_many_rows(const Linear& a, Launcher& launcher) {
  const Matrix& w = a.weight;
  // A normalised row is within sqrt(width) times its gains, far inside float16's range.
  const bool scaled = w.dtype == PF_FLOAT16 && a.norm.kind == NormKind::kNone;
  const bool direct = !scaled && !a.bias && a.activation == Activation::kNone &&
                      a.combine != Combine::kMultiply && (!w.packed || w.out % kPanel == 0);

  constexpr int kAlign = Blas::kWorkspaceAlignment;
  const int64_t stride = round_up(w.in, 8), sum_stride = round_up(w.out, kPanel);
  const int64_t staged_bytes = round_up(a.rows * stride * element_size(w.dtype), kAlign);
  const int64_t sum_bytes = direct ? 0 : a.rows * sum_stride * sizeof(float);
  char* workspace =
      launcher.scratch(Blas::kWorkspaceBytes + staged_bytes + sum_bytes + a.rows * sizeof(float));
  char* staged = workspace + Blas::kWorkspaceBytes;
  const Rows sums{reinterpret_cast<float*>(staged + staged_bytes), sum_stride};
  float* unscale = scaled ? sums[a.rows] : nullptr;

  with_type(w.dtype, [&](auto type) {
    using T = decltype(type);
    launcher.launch(stage<T>, a.rows, threads_for(ceil_div(w.in, 4), kMaxThreads),
                    kWarp * sizeof(float), a, reinterpret_cast<T*>(staged), stride, unscale);
  });
  const float keep = direct && a.combine == Combine::kAdd;
  launcher.blas->multiply(
      {staged, stride, direct ? a.y : sums, a.rows, w, direct ? a.scale : 1, keep}, launcher.stream,
      workspace);
  if (direct) return;
  const int threads = threads_for(w.out);
  launcher.launch(finish, dim3(a.rows, std::min(ceil_div(w.out, threads), 64)), threads, 0, a, sums,
                  unscale);
}

}  // namespace pf::cuda
