// The linear kernel for a few rows: norm, product and epilogue in one launch, in float32.
//
// A decoding step is a chain of small products, bound by latency. So a block takes only one memory
// sector's width of columns, which spreads even a small matrix over many multiprocessors, and its
// threads load their weights into registers while the previous kernel is still running.
#include "cuda/launcher.h"
#include "cuda/row_math.cuh"

namespace pf::cuda {
namespace {

constexpr int kMostThreads = 512;

// Two threads, of 128 bits each, span a 32-byte sector.
constexpr int kAcross = 2;

template <class T>
struct alignas(16) Pack {
  static constexpr int kSize = 16 / sizeof(T);
  T values[kSize];
};

// kAligned: whole packs may be read. Otherwise columns past the end read as zeros.
template <bool kAligned, class T>
PF_DEVICE uint4 load_pack(const T* from, int columns_left) {
  if constexpr (kAligned) {
    return *reinterpret_cast<const uint4*>(from);
  } else {
    Pack<T> pack;
#pragma unroll
    for (int c = 0; c < Pack<T>::kSize; ++c)
      narrow(c < columns_left ? widen(from[c]) : 0, pack.values[c]);
    uint4 bits;
    memcpy(&bits, &pack, sizeof bits);
    return bits;
  }
}

// Sums kCount values over the lanes that hold the same columns. Each exchange halves what a lane
// keeps, so it takes about kCount shuffles instead of four times that. The sums that this lane is
// left with are written to to[i], for their index i, unless another lane has the same ones.
template <int kCount, int kMask = kWarp / 2>
PF_DEVICE void fold_lanes(const float* values, float* to) {
  if constexpr (kMask < kAcross) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (to) to[i] = values[i];
    }
  } else if constexpr (kCount == 1) {
    const float sum = values[0] + from_lane_xor(values[0], kMask);
    fold_lanes<1, kMask / 2>(&sum, lane_index() & kMask ? nullptr : to);
  } else {
    const bool upper = lane_index() & kMask;
    float kept[kCount / 2];
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const float low = values[i], high = values[kCount / 2 + i];
      kept[i] = (upper ? high : low) + from_lane_xor(upper ? low : high, kMask);
    }
    fold_lanes<kCount / 2, kMask / 2>(kept, upper ? to + kCount / 2 : to);
  }
}

template <int kRows>
struct alignas(kRows >= 4 ? 16 : 4) Column {
  float x[kRows];
};

// What a kernel may assume. Each assumption frees registers for weights.
enum class Case { kOneChunkNoNorm, kOneChunk, kAligned, kAny };

// A block makes kRows x (2 packs) outputs. It goes through the inputs in chunks, of which each
// thread holds kDepth weight rows.
template <class T, int kRows, int kDepth, Case kCase>
__global__ void __launch_bounds__(kMostThreads, 1) few_rows(const Linear a) {
  constexpr int kPack = Pack<T>::kSize, kSums = kRows * kPack;
  constexpr bool kOneChunk = kCase <= Case::kOneChunk, kAligned = kCase <= Case::kAligned;
  const Norm norm = kCase == Case::kOneChunkNoNorm ? Norm{} : a.norm;
  const Matrix& w = a.weight;
  const int down = thread_count() / kAcross, own_row = thread_index() / kAcross;
  const int first_column = blockIdx.x * kAcross * kPack, first_row = blockIdx.y * kRows;
  const int column = first_column + thread_index() % kAcross * kPack;
  const T* next = static_cast<const T*>(w.data) + w.offset(own_row, column);
  const int64_t step = down * w.row_stride();

  uint4 weights[kDepth];
  const auto load_weights = [&](int chunk) {
    const int left = column < w.out ? w.in - chunk - own_row : 0;
#pragma unroll
    for (int i = 0; i < kDepth; ++i, next += step) {
      weights[i] = i * down < left ? load_pack<kAligned>(next, w.out - column) : uint4{0, 0, 0, 0};
    }
  };
  let_successor_start();
  load_weights(0);
  wait_for_predecessor();

  const int rows = min(kRows, a.rows - first_row);
  const int out_row = thread_index() % kSums / kPack;
  const int out_column = first_column + thread_index() / kSums * kPack + thread_index() % kPack;
  Output output;
  if (thread_index() < kAcross * kSums && out_row < rows && out_column < w.out) {
    output.load(a, first_row + out_row, out_column);
  }

  const Rows x{a.x[first_row], a.x.stride};
  auto* staged = shared_memory<Column<kRows>>();
  const Normalizer<kRows> normalizer(norm, x, rows, w.in, shared_memory<float>());
  float sums[kSums] = {};
  for (int chunk = 0; chunk < (kOneChunk ? 1 : w.in); chunk += kOneChunk ? 1 : kDepth * down) {
    if (chunk > 0) load_weights(chunk);
#pragma unroll
    for (int i = 0; i < kDepth / kAcross; ++i) {
      const int place = thread_index() * (kDepth / kAcross) + i, k = chunk + place;
      const bool inside = k < w.in;
      const float gain = inside ? gain_at(norm, k) : 0, bias = inside ? bias_at(norm, k) : 0;
      Column<kRows> inputs;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        inputs.x[r] = inside && r < rows ? normalizer.apply(r, x[r][k], gain, bias) : 0;
      }
      staged[place] = inputs;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const Column<kRows> inputs = staged[own_row + i * down];
      Pack<T> pack;
      memcpy(static_cast<void*>(&pack), &weights[i], sizeof pack);
#pragma unroll
      for (int c = 0; c < kPack; ++c) {
        const float weight = widen(pack.values[c]);
#pragma unroll
        for (int r = 0; r < kRows; ++r) sums[r * kPack + c] += inputs.x[r] * weight;
      }
    }
    __syncthreads();
  }

  float* partial = shared_memory<float>();  // [warp, kAcross, kSums]
  fold_lanes<kSums>(sums, partial + (warp_index() * kAcross + thread_index() % kAcross) * kSums);
  __syncthreads();
  if (!output.y) return;
  float sum = 0;
  for (int warp = 0; warp < thread_count() / kWarp; ++warp) {
    sum += partial[warp * kAcross * kSums + thread_index()];
  }
  output.store(a, sum);
}

template <class T, int kRows, int kDepth, Case kCase>
void launch_few_rows(const Linear& a, Launcher& launcher) {
  constexpr int kColumns = kAcross * Pack<T>::kSize;
  const int threads = threads_for(
      std::max(kAcross * ceil_div(a.weight.in, kDepth), kRows * kColumns), kMostThreads);
  const int staged = threads / kAcross * kDepth * kRows;
  const int partial = threads / kWarp * kRows * kColumns;
  const dim3 blocks(ceil_div(a.weight.out, kColumns), ceil_div(a.rows, kRows));
  launcher.launch(few_rows<T, kRows, kDepth, kCase>, blocks, threads,
                  sizeof(float) * std::max(staged, partial), a);
}

// Short of a full block, fewer rows per thread mean more threads and a shorter chain in each.
template <class T, int kRows>
void choose_depth(const Linear& a, Launcher& launcher) {
  constexpr int kMostDown = kMostThreads / kAcross;
  const bool shallow = a.weight.in <= 6 * kMostDown;
  if (a.norm.kind == NormKind::kNone && a.weight.in <= 12 * kMostDown) {
    if (shallow) return launch_few_rows<T, kRows, 6, Case::kOneChunkNoNorm>(a, launcher);
    return launch_few_rows<T, kRows, 12, Case::kOneChunkNoNorm>(a, launcher);
  }
  if (shallow) return launch_few_rows<T, kRows, 6, Case::kOneChunk>(a, launcher);
  launch_few_rows<T, kRows, 6, Case::kAligned>(a, launcher);
}

template <class T>
void choose_shape(const Linear& a, Launcher& launcher) {
  const Matrix& w = a.weight;
  if (reinterpret_cast<uintptr_t>(w.data) % 16 != 0 || w.row_stride() % Pack<T>::kSize != 0) {
    return launch_few_rows<T, 4, 2, Case::kAny>(a, launcher);
  }
  (a.rows == 1 ? choose_depth<T, 1> : choose_depth<T, 4>)(a, launcher);
}

}  // namespace

void linear_of_few_rows(const Linear& a, Launcher& launcher) {
  constexpr int kMostRows = 65535;  // A grid's second axis is no longer.
  for (int first = 0; first < a.rows; first += kMostRows) {
    Linear part = a;
    part.x.data = a.x[first];
    part.y.data = a.y[first];
    part.rows = std::min(kMostRows, a.rows - first);
    with_type(a.weight.dtype, [&](auto type) { choose_shape<decltype(type)>(part, launcher); });
  }
}

}  // namespace pf::cuda
