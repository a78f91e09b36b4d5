// Attention for a decoding step. One block handles one head of one row, and its warps divide the
// keys. If that leaves the device idle, a long cache is split among several blocks, whose partial
// results a second kernel merges.
#include "cuda/launcher.h"
#include "cuda/softmax.cuh"

namespace pf::cuda {
namespace {

constexpr int kWarps = 4;

// A partial result holds a head's weighted values, and then the largest score and the total.
constexpr int kExtra = 2;

// Merges `count` partial results into `softmax`, and returns one element's unnormalised sum.
PF_DEVICE float merge_parts(const float* parts, int count, int size, int element,
                            RunningSoftmax& softmax) {
  for (int p = 0; p < count; ++p) {
    softmax.largest = fmaxf(softmax.largest, parts[p * (size + kExtra) + size]);
  }
  float weighted = 0;
  for (int p = 0; p < count; ++p) {
    const float* part = parts + p * (size + kExtra);
    const float weight = softmax.weight(part[size]);
    weighted += weight * part[element];
    softmax.total += weight * part[size + 1];
  }
  return weighted;
}

// A lane holds kPerLane elements of a head. The grid is [rows * heads, splits].
// With `new_keys`, a row's own key and value come from there, rounded as the cache rounds them, and
// one block stores them for later steps, which saves a launch.
template <class T, int kPerLane>
__global__ void __launch_bounds__(kWarps* kWarp, 1)
    by_row(const Attend a, float* splits, const Rows new_keys, const Rows new_values) {
  constexpr int kKeys = 16 / kPerLane;  // A warp has the loads of this many keys in flight.
  begin_kernel();
  const int row = blockIdx.x / a.heads, head = blockIdx.x % a.heads, size = a.cache.head_size;
  const int cache_head = a.cache_head(head);
  const int sequence = a.visible.sequence[row], count = a.visible.count[row];
  const int newest = new_keys.data && sequence >= 0 ? a.position[row] : -1;
  // The loop below counts only the keys that are in the cache already.
  const bool sees_newest = newest >= 0 && newest < count;
  const int visible = count - sees_newest;

  float query[kPerLane], weighted[kPerLane] = {};
  int key_at[kPerLane], value_at[kPerLane];
#pragma unroll
  for (int e = 0; e < kPerLane; ++e) {
    // Lanes past the head read its last element again, times a query of zero.
    const int i = lane_index() + e * kWarp, inside = min(i, size - 1);
    query[e] = i < size ? a.queries[row][head * size + i] * a.scale : 0;
    key_at[e] = static_cast<int>(a.cache.keys.within(inside));
    value_at[e] = static_cast<int>(a.cache.values.within(inside));
  }

  RunningSoftmax softmax;
  const int stride = gridDim.y * kWarps * kKeys;
  for (int first = a.first_key(row) + (blockIdx.y * kWarps + warp_index()) * kKeys; first < visible;
       first += stride) {
    // Lane k looks up key k for the whole warp. Past the end it takes the last key, at weight 0.
    const int own = first + lane_index() % kKeys, index = min(own, visible - 1);
    const int position = index + (sees_newest && index >= newest);
    const int slot = a.visible.slots.find(sequence, position);
    const float offset = own < visible ? a.score_offset(row, head, position) : -kInfinity;
    const auto address = [&](const Plane& plane) {
      return reinterpret_cast<uint64_t>(static_cast<const T*>(plane.data) +
                                        plane.start(slot, cache_head, position));
    };
    const uint64_t key_start = address(a.cache.keys), value_start = address(a.cache.values);

    float scores[kKeys], values[kKeys][kPerLane];
#pragma unroll
    for (int k = 0; k < kKeys; ++k) {
      const T* key = reinterpret_cast<const T*>(from_lane(key_start, k));
      const T* value = reinterpret_cast<const T*>(from_lane(value_start, k));
      scores[k] = 0;
#pragma unroll
      for (int e = 0; e < kPerLane; ++e) {
        scores[k] += query[e] * widen(key[key_at[e]]);
        values[k][e] = widen(value[value_at[e]]);
      }
    }
    float largest = -kInfinity;
#pragma unroll
    for (int k = 0; k < kKeys; ++k) {
      scores[k] = soft_capped(warp_reduce(scores[k], Sum()), a.cap) + from_lane(offset, k);
      largest = fmaxf(largest, scores[k]);
    }
    const float shrink = softmax.raise(largest);
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) weighted[e] *= shrink;
#pragma unroll
    for (int k = 0; k < kKeys; ++k) {
      const float weight = softmax.weight(scores[k]);
      softmax.total += weight;
#pragma unroll
      for (int e = 0; e < kPerLane; ++e) weighted[e] += weight * values[k][e];
    }
  }

  // The last warp takes the new key and value, because it has had the fewest keys to read.
  if (newest >= 0 && blockIdx.y == 0 && warp_index() == kWarps - 1) {
    const int slot = a.visible.slots.find(sequence, newest);
    const bool stores = head % (a.heads / a.cache.heads) == 0;
    const auto append = [&](const Plane& plane, Rows from, int i) {
      if (i >= size) return 0.0f;
      T rounded;
      narrow(a.cache.storable(from[row][cache_head * size + i]), rounded);
      if (stores) static_cast<T*>(plane.data)[plane.start(slot, cache_head, newest) + i] = rounded;
      return widen(rounded);
    };
    float score = 0, value[kPerLane];
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) {
      score += query[e] * append(a.cache.keys, new_keys, lane_index() + e * kWarp);
      value[e] = append(a.cache.values, new_values, lane_index() + e * kWarp);
    }
    if (sees_newest) {
      score = soft_capped(warp_reduce(score, Sum()), a.cap) + a.score_offset(row, head, newest);
      const float shrink = softmax.raise(score), weight = softmax.weight(score);
      softmax.total += weight;
#pragma unroll
      for (int e = 0; e < kPerLane; ++e) weighted[e] = weighted[e] * shrink + weight * value[e];
    }
  }

  float* parts = shared_memory<float>();
  float* part = parts + warp_index() * (size + kExtra);
#pragma unroll
  for (int e = 0; e < kPerLane; ++e) {
    if (const int i = lane_index() + e * kWarp; i < size) part[i] = weighted[e];
  }
  if (lane_index() == 0) {
    part[size] = softmax.largest;
    part[size + 1] = softmax.total;
  }
  __syncthreads();
  for (int i = thread_index(); i < size; i += thread_count()) {
    RunningSoftmax merged;
    const float sum = merge_parts(parts, kWarps, size, i, merged);
    if (gridDim.y == 1) {
      a.y[row][head * size + i] = merged.normalise(sum);
      continue;
    }
    float* split = splits + (blockIdx.x * gridDim.y + blockIdx.y) * (size + kExtra);
    split[i] = sum;
    if (i > 0) continue;
    split[size] = merged.largest;
    split[size + 1] = merged.total;
  }
}

__global__ void merge_splits(const Attend a, const float* splits, int count) {
  begin_kernel();
  const int row = blockIdx.x / a.heads, head = blockIdx.x % a.heads, size = a.cache.head_size;
  for (int i = thread_index(); i < size; i += thread_count()) {
    RunningSoftmax merged;
    const float sum =
        merge_parts(splits + blockIdx.x * count * (size + kExtra), count, size, i, merged);
    a.y[row][head * size + i] = merged.normalise(sum);
  }
}

}  // namespace

void attend_by_row(const Attend& a, Launcher& launcher, const Append* appended) {
  // Merging splits costs a launch, which takes about as long as reading kKeysWorthASplit keys.
  constexpr int kKeysWorthASplit = 192, kMostSplits = 32;
  const int size = a.cache.head_size, blocks = a.rows * a.heads;
  const int count = std::clamp(
      std::min(a.visible.max_keys / kKeysWorthASplit, 4 * launcher.multiprocessors / blocks), 1,
      kMostSplits);
  const size_t part_bytes = (size + kExtra) * sizeof(float);
  float* splits =
      count > 1 ? reinterpret_cast<float*>(launcher.scratch(blocks * count * part_bytes)) : nullptr;
  with_type(a.cache.dtype, [&](auto type) {
    using T = decltype(type);
    const auto kernel = size <= 64    ? by_row<T, 2>
                        : size <= 128 ? by_row<T, 4>
                        : size <= 256 ? by_row<T, 8>
                                      : by_row<T, 16>;
    launcher.launch(kernel, dim3(blocks, count), kWarps * kWarp, kWarps * part_bytes, a, splits,
                    appended ? appended->keys : Rows{}, appended ? appended->values : Rows{});
  });
  if (count > 1) launcher.launch(merge_splits, blocks, threads_for(size), 0, a, splits, count);
}

}  // namespace pf::cuda
