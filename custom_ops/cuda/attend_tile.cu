// Attention for encoders and prompts. A block takes 16 neighbouring rows of one head, and passes
// the keys and values that they share through shared memory, 32 at a time.
#include "cuda/launcher.h"
#include "cuda/softmax.cuh"

namespace pf::cuda {
namespace {

constexpr int kWarps = 4, kRowsPerWarp = 4, kTileRows = kWarps * kRowsPerWarp;

// A block's shared memory. Heads are padded with zeros to kSize elements.
template <int kSize>
struct Tile {
  alignas(16) float queries[kTileRows][kSize];
  // A lane reads one key; the padding puts neighbouring keys in different banks.
  alignas(16) float keys[kWarp][kSize + 4];
  float values[kWarp][kSize];
  alignas(16) float weights[kWarps][kWarp][kRowsPerWarp];
  int sequence[kTileRows], begin[kTileRows], visible[kTileRows];
};

PF_DEVICE float4 load4(const float* from) { return *reinterpret_cast<const float4*>(from); }

template <class T, int kSize>
PF_DEVICE void load_keys(const Attend& a, Tile<kSize>& tile, int sequence, int head, int first,
                         int count) {
  const int cache_head = a.cache_head(head);
#pragma unroll 4
  for (int k = warp_index(); k < kWarp; k += kWarps) {
    const int position = min(first + k, count - 1), slot = a.visible.slots.find(sequence, position);
    const auto read = [&](const Plane& plane, int i) {
      const T* vector = static_cast<const T*>(plane.data) + plane.start(slot, cache_head, position);
      return i < a.cache.head_size ? widen(vector[plane.within(i)]) : 0;
    };
#pragma unroll
    for (int e = 0; e < kSize / kWarp; ++e) {
      const int i = lane_index() + e * kWarp;
      tile.keys[k][i] = read(a.cache.keys, i);
      tile.values[k][i] = read(a.cache.values, i);
    }
  }
}

// Scores this lane's key against each of the warp's queries.
template <int kSize>
PF_DEVICE void score_keys(const Tile<kSize>& tile, float (&scores)[kRowsPerWarp]) {
#pragma unroll 4
  for (int i = 0; i < kSize; i += 4) {
    const float4 key = load4(&tile.keys[lane_index()][i]);
#pragma unroll
    for (int r = 0; r < kRowsPerWarp; ++r) {
      const float4 q = load4(&tile.queries[warp_index() * kRowsPerWarp + r][i]);
      scores[r] += q.x * key.x + q.y * key.y + q.z * key.z + q.w * key.w;
    }
  }
}

// The grid is [ceil(rows / 16) * heads].
template <class T, int kSize>
__global__ void __launch_bounds__(kWarps* kWarp, 1) by_tile(const Attend a) {
  constexpr int kPerLane = kSize / kWarp;
  begin_kernel();
  Tile<kSize>& tile = *shared_memory<Tile<kSize>>();
  const int first_row = blockIdx.x / a.heads * kTileRows, head = blockIdx.x % a.heads;
  const int rows = min(kTileRows, a.rows - first_row), size = a.cache.head_size;
  const int own = warp_index() * kRowsPerWarp;

  for (int at = thread_index(); at < kTileRows * kSize; at += thread_count()) {
    const int r = at / kSize, i = at % kSize;
    tile.queries[r][i] =
        r < rows && i < size ? a.queries[first_row + r][head * size + i] * a.scale : 0;
  }
  if (const int r = thread_index(); r < rows) {
    tile.sequence[r] = a.visible.sequence[first_row + r];
    tile.begin[r] = a.first_key(first_row + r);
    tile.visible[r] = a.visible.count[first_row + r];
  }
  __syncthreads();

  RunningSoftmax softmax[kRowsPerWarp];
  float weighted[kRowsPerWarp][kPerLane] = {};
  // Rows [run, end) are of one sequence.
  for (int run = 0, end = 0; run < rows; run = end) {
    int begin = tile.begin[run], count = 0;
    for (; end < rows && tile.sequence[end] == tile.sequence[run]; ++end) {
      begin = min(begin, tile.begin[end]);
      count = max(count, tile.visible[end]);
    }
    for (int first = begin; first < count; first += kWarp) {
      load_keys<T>(a, tile, tile.sequence[run], head, first, count);
      __syncthreads();
      float scores[kRowsPerWarp] = {};
      score_keys(tile, scores);
      const int key = first + lane_index();
#pragma unroll
      for (int r = 0; r < kRowsPerWarp; ++r) {
        const bool seen = own + r >= run && own + r < end && key >= tile.begin[own + r] &&
                          key < tile.visible[own + r];
        const float score =
            seen ? soft_capped(scores[r], a.cap) + a.score_offset(first_row + own + r, head, key)
                 : -kInfinity;
        const float shrink = softmax[r].raise(warp_reduce(score, Max()));
        const float weight = softmax[r].weight(score);
        softmax[r].total += warp_reduce(weight, Sum());
        tile.weights[warp_index()][lane_index()][r] = weight;
#pragma unroll
        for (int e = 0; e < kPerLane; ++e) weighted[r][e] *= shrink;
      }
      __syncwarp();
      float mixed[kRowsPerWarp][kPerLane] = {};
#pragma unroll 4
      for (int k = 0; k < kWarp; ++k) {
        const float4 w = load4(tile.weights[warp_index()][k]);
#pragma unroll
        for (int e = 0; e < kPerLane; ++e) {
          const float value = tile.values[k][lane_index() + e * kWarp];
          mixed[0][e] += w.x * value;
          mixed[1][e] += w.y * value;
          mixed[2][e] += w.z * value;
          mixed[3][e] += w.w * value;
        }
      }
      // Rows of other sequences skip these values: a weight of zero times a NaN would be NaN.
#pragma unroll
      for (int r = 0; r < kRowsPerWarp; ++r) {
#pragma unroll
        for (int e = 0; e < kPerLane; ++e) {
          if (own + r >= run && own + r < end) weighted[r][e] += mixed[r][e];
        }
      }
      __syncthreads();
    }
  }

#pragma unroll
  for (int r = 0; r < kRowsPerWarp; ++r) {
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) {
      if (const int i = lane_index() + e * kWarp; own + r < rows && i < size) {
        a.y[first_row + own + r][head * size + i] = softmax[r].normalise(weighted[r][e]);
      }
    }
  }
}

template <class T, int kSize>
void launch_by_tile(const Attend& a, Launcher& launcher) {
  launcher.launch(by_tile<T, kSize>, ceil_div(a.rows, kTileRows) * a.heads, kWarps * kWarp,
                  sizeof(Tile<kSize>), a);
}

}  // namespace

void attend_by_tile(const Attend& a, Launcher& launcher) {
  with_type(a.cache.dtype, [&](auto type) {
    using T = decltype(type);
    if (a.cache.head_size <= 64) return launch_by_tile<T, 64>(a, launcher);
    launch_by_tile<T, kMaxTileHeadSize>(a, launcher);
  });
}

}  // namespace pf::cuda
