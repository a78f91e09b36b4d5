// How a block multiplies a few rows by a narrow strip of columns, for linear_few.cu and experts.cu.
#pragma once

#include "cuda/launcher.h"
#include "cuda/weights.cuh"

namespace pf::cuda {

constexpr int kMaxStripThreads = 512;

// A strip is two threads wide: their two 128-bit loads fill a 32-byte memory sector.
constexpr int kAcross = 2;

// The two choices of how many weight rows a thread holds. With 12, the inputs of four rows fill the
// 48 KB of shared memory. For a quantised matrix, the count must be whole runs and divide kGroup.
template <class T>
constexpr int kShallow = sizeof(T) == 1 ? 8 : 6;
template <class T>
constexpr int kDeep = sizeof(T) == 1 ? 8 : 12;

// Sums kCount values over the lanes that hold the same columns. Each exchange halves what a lane
// keeps, so it takes about kCount shuffles instead of four times that. Sum i is written to
// `to[i]` by a single lane, even where several lanes end up with that sum.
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

// The same input column of kRows rows.
template <int kRows>
struct alignas(kRows >= 4 ? 16 : 4) InputColumn {
  float x[kRows];
};

// A block makes kRows x kColumns outputs. It goes through the inputs in chunks, of which each
// thread holds kDepth weight rows. All its threads must call `accumulate` and `reduce`.
template <class T, int kRows, int kDepth, bool kAligned>
class Strip {
 public:
  static constexpr int kPack = kPackColumns<T>, kSums = kRows * kPack, kColumns = kAcross * kPack;

  static int threads(const Matrix& w) {
    return threads_for(std::max(kAcross * ceil_div(w.in, kDepth), kRows * kColumns),
                       kMaxStripThreads);
  }
  static size_t shared_bytes(int threads) {
    return sizeof(float) * kRows * std::max(threads / kAcross * kDepth, threads / kWarp * kColumns);
  }

  PF_DEVICE explicit Strip(int index) : first_column_(index * kColumns) {}

  static PF_DEVICE int chunk_size() { return kDepth * down(); }

  // Each of the first threads finishes one output, at this row and column.
  static PF_DEVICE int out_row() { return thread_index() % kSums / kPack; }
  PF_DEVICE int out_column() const {
    return first_column_ + thread_index() / kSums * kPack + thread_index() % kPack;
  }
  PF_DEVICE bool has_output(const Matrix& w, int rows) const {
    return thread_index() < kAcross * kSums && out_row() < rows && out_column() < w.out;
  }

  PF_DEVICE void load(const Matrix& w, int chunk) {
    weights_.load(w, chunk, own_row(), down(), first_column_ + thread_index() % kAcross * kPack);
  }

  // Adds the loaded chunk's products to `sums`. inputs_at(k) returns the rows' input column k, and
  // must return zeros past the last column.
  template <class Inputs>
  PF_DEVICE void accumulate(int chunk, const Inputs& inputs_at, float (&sums)[kSums]) const {
    auto* staged = shared_memory<InputColumn<kRows>>();
#pragma unroll
    for (int i = 0; i < kDepth / kAcross; ++i) {
      const int place = thread_index() * (kDepth / kAcross) + i;
      const InputColumn<kRows> inputs = inputs_at(chunk + place);
      staged[weights_.staged_at(place, down())] = inputs;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const InputColumn<kRows> inputs = staged[own_row() + i * down()];
#pragma unroll
      for (int c = 0; c < kPack; ++c) {
        const float weight = weights_.at(i, c);
#pragma unroll
        for (int r = 0; r < kRows; ++r) sums[r * kPack + c] += inputs.x[r] * weight;
      }
    }
    __syncthreads();
  }

  // Adds up all threads' sums, and returns the total for this thread's output if it is `wanted`.
  // Shared memory stays in use until the next barrier.
  static PF_DEVICE float reduce(const float (&sums)[kSums], bool wanted) {
    float* partial = shared_memory<float>();  // [warp, kAcross, kSums]
    fold_lanes<kSums>(sums, partial + (warp_index() * kAcross + thread_index() % kAcross) * kSums);
    __syncthreads();
    if (!wanted) return 0;
    float sum = 0;
    for (int warp = 0; warp < thread_count() / kWarp; ++warp) {
      sum += partial[warp * kAcross * kSums + thread_index()];
    }
    return sum;
  }

 private:
  static PF_DEVICE int down() { return thread_count() / kAcross; }
  static PF_DEVICE int own_row() { return thread_index() / kAcross; }

  const int first_column_;
  Fragment<T, kDepth, kAligned> weights_;
};

}  // namespace pf::cuda
