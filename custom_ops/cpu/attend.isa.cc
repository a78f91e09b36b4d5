// The attention kernel. Neighbouring rows that read the same keys (an encoder's tokens, a
// sentence's beams) are computed four at a time and share each load. A row is summed in the same
// order by itself and among four.
#include <algorithm>

#include "cpu/thread_pool.h"
#include "cpu/vec.h"
#include "cpu/vector_kernels.h"

namespace pf::cpu::PF_ISA {
namespace {

constexpr int kTileRows = 4;

// One thread's scratch memory. `width` is the head size, rounded up to whole vectors.
struct ThreadBuffers {
  int width;
  int64_t capacity;  // The most keys, rounded up to whole vectors.
  const float** keys;
  const float** values;
  float* queries;  // [kTileRows, width]
  float* scores;   // [kTileRows, capacity]
  float* copies;   // [2, capacity, width], for caches that cannot be read in place
};

bool readable_in_place(const KeyValues& cache) {
  return cache.has_contiguous_float32_heads() && cache.head_size % kLanes == 0;
}

// The positions [begin, end) cover every key that some rows see. `begin` is a multiple of 16, so
// that a key's lane, and with it the order of a sum, does not depend on the other rows.
struct KeyRange {
  int begin, end;

  KeyRange(const Attend& a, int first_row, int last_row) {
    end = *std::max_element(a.visible.count + first_row, a.visible.count + last_row);
    begin = a.first_key(first_row);
    for (int row = first_row; row < last_row; ++row) begin = std::min(begin, a.first_key(row));
    begin -= begin % 16;
    if (begin >= end) begin = end = 0;
  }
};

// Points vectors[j] at position j of the plane, as `width` floats.
void gather(const Attend& a, const Plane& plane, int sequence, int head, KeyRange keys, int width,
            const float** vectors, float* copies) {
  const int size = a.cache.head_size;
  const bool in_place = readable_in_place(a.cache);
  for (int j = keys.begin; j < keys.end; ++j) {
    const int64_t start = plane.start(a.visible.ancestor(sequence, j), head, j);
    if (in_place) {
      vectors[j] = static_cast<const float*>(plane.data) + start;
      for (int i = 0; i < size; i += 16) __builtin_prefetch(vectors[j] + i, 0, 2);
      continue;
    }
    float* copy = copies + int64_t{j} * width;
    with_type(a.cache.dtype, [&](auto type) {
      const auto* from = static_cast<const decltype(type)*>(plane.data) + start;
      for (int i = 0; i < size; i += plane.chunk, from += plane.chunk_stride) {
        for (int e = 0; e < plane.chunk; ++e) copy[i + e] = widen(from[e]);
      }
    });
    std::fill(copy + size, copy + width, 0.0f);
    vectors[j] = copy;
  }
  for (int j = keys.end; j % kLanes != 0; ++j) vectors[j] = vectors[j - 1];
}

template <int kRows>
void score(const Attend& a, const ThreadBuffers& buffers, KeyRange keys) {
  constexpr int kKeys = kLanes / kRows;
  for (int j = keys.begin; j < keys.end; j += kKeys) {
    Vec products[kLanes] = {};
    for (int i = 0; i < buffers.width; i += kLanes) {
      PF_UNROLL
      for (int k = 0; k < kKeys; ++k) {
        const Vec key = load(buffers.keys[j + k] + i);
        PF_UNROLL
        for (int r = 0; r < kRows; ++r) {
          Vec& total = products[r * kKeys + k];
          total = multiply_add(load(buffers.queries + r * buffers.width + i), key, total);
        }
      }
    }
    float scores[kLanes];
    const Vec scaled = sums_of(products) * a.scale;
    store(scores, a.cap > 0 ? soft_cap(scaled, a.cap) : scaled);
    PF_UNROLL
    for (int r = 0; r < kRows; ++r) {
      std::memcpy(buffers.scores + r * buffers.capacity + j, scores + r * kKeys,
                  kKeys * sizeof(float));
    }
  }
}

// Turns a row's scores into unnormalised probabilities, which are zero outside the keys that the
// row sees. Returns the factor that normalises them.
float softmax(const Attend& a, int row, int head, float* scores, KeyRange keys) {
  const int visible = std::max(a.visible.count[row], keys.begin);
  const int first = std::min(a.first_key(row), visible);
  if (a.bias.data) {
    for (int j = first; j < visible; ++j) scores[j] += a.bias.at(head, j - a.position[row]);
  }
  if (a.visible.mask.data) {
    const float* mask = a.visible.mask.row(row, head);
    for (int j = first; j < visible; ++j) scores[j] += mask[j * a.visible.mask.key_stride];
  }
  const int padded = round_up(keys.end, kLanes), count = padded - keys.begin;
  std::fill(scores + keys.begin, scores + first, -kInfinity);
  std::fill(scores + visible, scores + padded, -kInfinity);
  const float largest = largest_of(scores + keys.begin, count);
  const float total = exponentiate(scores + keys.begin, count, largest == -kInfinity ? 0 : largest);
  return total == 0 ? 0 : 1 / total;
}

// Writes each row's weighted sum of values from element `first` on, in the widest strips that fit.
template <int kRows, int kVectors>
void sum_values(const ThreadBuffers& buffers, KeyRange keys, const float* scales, Rows y, int size,
                int first) {
  for (; first + kVectors * kLanes <= buffers.width; first += kVectors * kLanes) {
    Vec total[kRows][kVectors] = {};
    for (int j = keys.begin; j < keys.end; ++j) {
      PF_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Vec value = load(buffers.values[j] + first + v * kLanes);
        PF_UNROLL
        for (int r = 0; r < kRows; ++r) {
          total[r][v] =
              multiply_add(splat(buffers.scores[r * buffers.capacity + j]), value, total[r][v]);
        }
      }
    }
    // The results go through `strip`, because a partial store calls memcpy, and a call here would
    // make the compiler keep the sums out of registers.
    float strip[kRows][kVectors * kLanes];
    PF_UNROLL
    for (int r = 0; r < kRows; ++r) {
      PF_UNROLL
      for (int v = 0; v < kVectors; ++v) store(strip[r] + v * kLanes, total[r][v] * scales[r]);
    }
    for (int r = 0; r < kRows; ++r) {
      std::copy_n(strip[r], std::min(kVectors * kLanes, size - first), y[r] + first);
    }
  }
  if constexpr (kVectors > 1)
    sum_values<kRows, kVectors / 2>(buffers, keys, scales, y, size, first);
}

template <int kRows>
void attend_rows(const Attend& a, const ThreadBuffers& buffers, int row, int head) {
  const int size = a.cache.head_size;
  const KeyRange keys(a, row, row + kRows);
  float scales[kRows];
  for (int r = 0; r < kRows; ++r) {
    const float* query = a.queries[row + r] + head * size;
    for (int i = 0; i < size; i += kLanes) {
      store(buffers.queries + r * buffers.width + i, load_first(query + i, size - i));
    }
  }
  score<kRows>(a, buffers, keys);
  for (int r = 0; r < kRows; ++r) {
    scales[r] = softmax(a, row + r, head, buffers.scores + r * buffers.capacity, keys);
  }
  sum_values<kRows, kRows == 1 ? 8 : kRegisters / 8>(buffers, keys, scales,
                                                     {a.y[row] + head * size, a.y.stride}, size, 0);
}

// Computes one head of rows [first, last). Keys are gathered once for each run of one sequence.
void attend_range(const Attend& a, const ThreadBuffers& buffers, int first, int last, int head) {
  const int cache_head = a.cache_head(head);
  for (int row = first; row < last;) {
    const int sequence = a.visible.sequence[row];
    int end = row + 1;
    while (end < last && a.visible.sequence[end] == sequence) ++end;
    const KeyRange keys(a, row, end);
    gather(a, a.cache.keys, sequence, cache_head, keys, buffers.width, buffers.keys,
           buffers.copies);
    gather(a, a.cache.values, sequence, cache_head, keys, buffers.width, buffers.values,
           buffers.copies + buffers.capacity * buffers.width);
    for (; row + kTileRows <= end; row += kTileRows) attend_rows<kTileRows>(a, buffers, row, head);
    for (; row < end; ++row) attend_rows<1>(a, buffers, row, head);
  }
}

}  // namespace

void attend(const Attend& a, const Workspace& workspace) {
  constexpr int kRowsPerItem = 32;
  const int width = round_up(a.cache.head_size, kLanes);
  const int keys = *std::max_element(a.visible.count, a.visible.count + a.rows);
  const int64_t capacity = round_up(keys + 1, 16);
  const int64_t copies = readable_in_place(a.cache) ? 0 : 2 * capacity * width;
  const int64_t buffer_bytes =
      round_up(2 * capacity * sizeof(float*) + 4 * (kTileRows * (width + capacity) + copies), 64);
  // The work counts 4-fold: the cache comes from memory or another core, which is the larger cost.
  const int threads = workspace.threads_for(int64_t{4} * a.rows * a.heads * width * keys);
  char* memory = workspace.scratch(threads * buffer_bytes);

  const int ranges = ceil_div(a.rows, kRowsPerItem);
  parallel_for(threads, a.heads * ranges, [&](int item, int thread) {
    const auto** vectors = reinterpret_cast<const float**>(memory + thread * buffer_bytes);
    float* queries = reinterpret_cast<float*>(vectors + 2 * capacity);
    float* scores = queries + kTileRows * width;
    const ThreadBuffers buffers{.width = width,
                                .capacity = capacity,
                                .keys = vectors,
                                .values = vectors + capacity,
                                .queries = queries,
                                .scores = scores,
                                .copies = scores + kTileRows * capacity};
    const int first = item % ranges * kRowsPerItem;
    attend_range(a, buffers, first, std::min(first + kRowsPerItem, a.rows), item / ranges);
  });
}

}  // namespace pf::cpu::PF_ISA
