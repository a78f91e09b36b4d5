// The linear kernel for many rows: cuBLAS, between a kernel that normalises and narrows its input
// and one that applies the epilogue. Quantised weights are widened to float16, some panels at a
// time.
#include "core/kernels/backend.h"
#include "cuda/blas.h"
#include "cuda/row_math.cuh"
#include "cuda/weights.cuh"

namespace pf::cuda {
namespace {

// One block normalises and narrows one row. With `unscale`, the row is first divided by the power
// of two that brings its largest element just under 2^15, since T5's activations overflow float16.
template <class T>
__global__ void stage(const Linear a, T* staged, int64_t stride, float* unscale) {
  begin_kernel();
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

// The grid is [panels * groups]: a thread block widens one block of `w` to packed float16, and a
// thread one run of rows of one pack.
template <class T>
__global__ void widen_blocks(const Matrix w, __half* to) {
  begin_kernel();
  constexpr int kPack = kPackColumns<T>, kAcross = kPanel / kPack;
  const int column = blockIdx.x / w.groups() * kPanel + thread_index() % kAcross * kPack;
  const int first = blockIdx.x % w.groups() * kGroup + thread_index() / kAcross * T::kRun;
  Fragment<T, T::kRun, true> fragment;
  fragment.load(w, first, 0, 0, column);
#pragma unroll
  for (int i = 0; i < T::kRun; ++i) {
    Unpacked<__half, kPack> pack;
#pragma unroll
    for (int c = 0; c < kPack; ++c) narrow(fragment.at(i, c), pack.values[c]);
    if (first + i < w.in)
      *reinterpret_cast<decltype(pack)*>(to + w.offset(first + i, column)) = pack;
  }
}

// Panels are widened in batches that are still in the L2 cache when the product reads them.
int panels_at_a_time(const Matrix& w) {
  constexpr int64_t kBytes = 16 << 20;
  return std::clamp<int64_t>(kBytes / (w.panel_stride() * 2), 1, ceil_div(w.out, kPanel));
}

void multiply_widened(const Product& whole, __half* widened, Launcher& launcher) {
  const Matrix& w = whole.weight;
  const int most = panels_at_a_time(w) * kPanel;
  for (int first = 0; first < w.out; first += most) {
    const Matrix panels = w.columns(first / kPanel, std::min(most, w.out - first));
    with_quantised_type(w, [&](auto type) {
      using T = decltype(type);
      launcher.launch(widen_blocks<T>, ceil_div(panels.out, kPanel) * w.groups(),
                      kBlockValues / (T::kRun * kPackColumns<T>), 0, panels, widened);
    });
    Product part = whole;
    part.weight = panels;
    part.weight.data = widened;
    part.weight.dtype = PF_FLOAT16;
    part.weight.bits = 16;
    part.y = whole.y.from_column(first);
    launcher.blas->multiply(part, launcher);
  }
}

// Applies the epilogue to cuBLAS's result. `sums` may be a.y.
__global__ void finish(const Linear a, const Rows sums, const float* unscale) {
  begin_kernel();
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
  const int dtype = w.is_quantised() ? PF_FLOAT16 : w.dtype;
  // A normalised row is within sqrt(width) times its gains, far inside float16's range.
  const bool scaled = dtype == PF_FLOAT16 && a.norm.kind == NormKind::kNone;
  const bool fits = !w.packed || w.out % kPanel == 0 || a.y_has_whole_panels;
  // `direct` means that cuBLAS writes the final result, and `in_place` that its sums can go into y.
  const bool direct = fits && !scaled && !a.bias && a.cap == 0 &&
                      a.activation == Activation::kNone && a.combine != Combine::kMultiply;
  const bool in_place = direct || (fits && a.combine == Combine::kStore);

  constexpr int kAlign = Scratch::kAlignment;
  const int64_t stride = round_up(w.in, 8), sum_stride = round_up(w.out, kPanel);
  const int64_t staged_bytes = round_up(a.rows * stride * element_size(dtype), kAlign);
  const int64_t sum_bytes = in_place ? 0 : a.rows * sum_stride * sizeof(float);
  const int64_t widened_bytes =
      w.is_quantised() ? round_up(panels_at_a_time(w) * w.panel_stride() * 2, kAlign) : 0;
  char* widened =
      launcher.scratch(widened_bytes + staged_bytes + sum_bytes + a.rows * sizeof(float));
  char* staged = widened + widened_bytes;
  char* summed = staged + staged_bytes;
  const Rows sums = in_place ? a.y : Rows{reinterpret_cast<float*>(summed), sum_stride};
  float* unscale = scaled ? reinterpret_cast<float*>(summed + sum_bytes) : nullptr;

  with_type(dtype, [&](auto type) {
    using T = decltype(type);
    launcher.launch(stage<T>, a.rows, threads_for(ceil_div(w.in, 4), kMaxThreads),
                    kWarp * sizeof(float), a, reinterpret_cast<T*>(staged), stride, unscale);
  });
  const float beta = direct && a.combine == Combine::kAdd;
  const Product product{staged, stride, sums, a.rows, w, direct ? a.scale : 1, beta};
  if (w.is_quantised()) {
    multiply_widened(product, reinterpret_cast<__half*>(widened), launcher);
  } else {
    launcher.blas->multiply(product, launcher);
  }
  if (direct) return;
  const int threads = threads_for(w.out);
  launcher.launch(finish, dim3(a.rows, std::min(ceil_div(w.out, threads), 64)), threads, 0, a, sums,
                  unscale);
}

}  // namespace pf::cuda
