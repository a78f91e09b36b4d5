// The linear kernel for a few rows: norm, product and epilogue in one launch, in float32.
//
// A decoding step is a chain of small products, bound by latency. So a block takes only one memory
// sector's width of columns, which spreads even a small matrix over many multiprocessors, and its
// threads load their weights into registers while the previous kernel is still running.
#include "cuda/launcher.h"
#include "cuda/row_math.cuh"
#include "cuda/weights.cuh"

namespace pf::cuda {
namespace {

constexpr int kMostThreads = 512;

// Two threads, of 128 bits each, span a 32-byte sector.
constexpr int kAcross = 2;

// Weight rows that a thread holds. With 12, four rows' inputs fill the 48 KB of shared memory; the
// rows of an 8-bit matrix must divide a group.
template <class T>
constexpr int kShallow = sizeof(T) == 1 ? 8 : 6;
template <class T>
constexpr int kDeep = sizeof(T) == 1 ? 8 : 12;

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
PF_DEVICE void multiply_few(const Linear& a, float share) {
  constexpr int kPack = kPackColumns<T>, kSums = kRows * kPack;
  constexpr bool kOneChunk = kCase <= Case::kOneChunk, kAligned = kCase <= Case::kAligned;
  const Norm norm = kCase == Case::kOneChunkNoNorm ? Norm{} : a.norm;
  const Matrix& w = a.weight;
  const int down = thread_count() / kAcross, own_row = thread_index() / kAcross;
  const int first_column = blockIdx.x * kAcross * kPack, first_row = blockIdx.y * kRows;
  const int column = first_column + thread_index() % kAcross * kPack;

  Share<T, kDepth, kAligned> weights;
  let_successor_start();
  weights.load(w, 0, own_row, down, column);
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
    if (chunk > 0) weights.load(w, chunk, own_row, down, column);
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
      staged[weights.staged_at(place, down)] = inputs;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const Column<kRows> inputs = staged[own_row + i * down];
#pragma unroll
      for (int c = 0; c < kPack; ++c) {
        const float weight = weights.at(i, c);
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
  output.store(a, sum, share);
}

template <class T, int kRows, int kDepth, Case kCase>
__global__ void __launch_bounds__(kMostThreads, 1) few_rows(const Linear a) {
  multiply_few<T, kRows, kDepth, kCase>(a, 1);
}

// A block has one row. Its weights are not known until the router has run.
template <class T>
__global__ void __launch_bounds__(kMostThreads, 1) routed_rows(const Routed a) {
  take_turn();
  multiply_few<T, 1, kShallow<T>, Case::kAligned>(a.linear_of(a.expert_of(blockIdx.y)),
                                                  a.share_of(blockIdx.y));
}

template <class T, int kRows, int kDepth, class Arguments>
void launch_blocks(void (*kernel)(Arguments), const Arguments& arguments, const Linear& a,
                   Launcher& launcher) {
  constexpr int kColumns = kAcross * kPackColumns<T>;
  const int threads = threads_for(
      std::max(kAcross * ceil_div(a.weight.in, kDepth), kRows * kColumns), kMostThreads);
  const int staged = threads / kAcross * kDepth * kRows;
  const int partial = threads / kWarp * kRows * kColumns;
  const dim3 blocks(ceil_div(a.weight.out, kColumns), ceil_div(a.rows, kRows));
  launcher.launch(kernel, blocks, threads, sizeof(float) * std::max(staged, partial), arguments);
}

template <class T, int kRows, int kDepth, Case kCase>
void launch_few_rows(const Linear& a, Launcher& launcher) {
  launch_blocks<T, kRows, kDepth>(few_rows<T, kRows, kDepth, kCase>, a, a, launcher);
}

// Short of a full block, fewer rows per thread mean more threads and a shorter chain in each.
template <class T, int kRows>
void choose_depth(const Linear& a, Launcher& launcher) {
  constexpr int kMostDown = kMostThreads / kAcross, kDepth = kShallow<T>;
  const bool shallow = a.weight.in <= kDepth * kMostDown;
  if (a.norm.kind == NormKind::kNone && a.weight.in <= kDeep<T> * kMostDown) {
    if (shallow) return launch_few_rows<T, kRows, kDepth, Case::kOneChunkNoNorm>(a, launcher);
    return launch_few_rows<T, kRows, kDeep<T>, Case::kOneChunkNoNorm>(a, launcher);
  }
  if (shallow) return launch_few_rows<T, kRows, kDepth, Case::kOneChunk>(a, launcher);
  launch_few_rows<T, kRows, kDepth, Case::kAligned>(a, launcher);
}

template <class T>
void choose_shape(const Linear& a, Launcher& launcher) {
  if constexpr (sizeof(T) > 1) {
    if (!is_aligned(a.weight) || a.weight.row_stride() % kPackColumns<T> != 0) {
      return launch_few_rows<T, 4, 2, Case::kAny>(a, launcher);
    }
  }
  (a.rows == 1 ? choose_depth<T, 1> : choose_depth<T, 4>)(a, launcher);
}

// Calls body(first row, those rows) for as many rows at a time as a grid's second axis holds.
template <class Body>
void in_grids(const Linear& a, Body body) {
  constexpr int kMostRows = 65535;
  for (int first = 0; first < a.rows; first += kMostRows) {
    Linear part = a;
    part.x.data = a.x[first];
    part.y.data = a.y[first];
    part.rows = std::min(kMostRows, a.rows - first);
    body(first, part);
  }
}

}  // namespace

void linear_of_few_rows(const Linear& a, Launcher& launcher) {
  in_grids(a, [&](int, const Linear& part) {
    with_element_type(a.weight, [&](auto type) { choose_shape<decltype(type)>(part, launcher); });
  });
}

void routed(const Routed& a, Launcher& launcher) {
  in_grids(a.linear, [&](int first, const Linear& rows) {
    Routed part = a;
    part.linear = rows;
    part.expert += int64_t{first} * a.stride;
    if (a.log_sum_exp) {
      part.logit += int64_t{first} * a.stride;
      part.log_sum_exp += first;
    }
    with_element_type(rows.weight, [&](auto type) {
      using T = decltype(type);
      launch_blocks<T, 1, kShallow<T>>(routed_rows<T>, part, rows, launcher);
    });
  });
}

}  // namespace pf::cuda
