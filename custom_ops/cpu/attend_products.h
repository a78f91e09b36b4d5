// Attention's two products, over one segment of one head's keys. The keys are transposed as they
// are read, so both are tiles like the linear kernel's. A score is one chain of multiply-adds over
// the head's elements, and a result one chain over the segment's keys, whatever shares their tile.
#pragma once

#include <algorithm>
#include <iterator>

#include "core/base/tensor.h"
#include "core/kernels/attention.h"
#include "cpu/tile.h"

namespace pf::cpu::PF_ISA {

// Segments start at multiples of this many positions. It is part of the order of summation.
constexpr int kSegment = 256;

struct Range {
  int begin, end;

  int size() const { return end - begin; }
  bool empty() const { return begin >= end; }
  Range within(Range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  Range whole_vectors() const { return {begin - begin % kLanes, round_up(end, kLanes)}; }
};

// The padding keeps a tile's rows of scores in different sets of the processor's cache.
constexpr int kScoreStride = kSegment + 16;

// A segment's keys or values: number j has contiguous elements from data[offsets[j]] on.
struct Vectors {
  const char* data;
  const int64_t* offsets;  // In bytes.
  int dtype;

  template <class T>
  const T* at(int64_t j) const {
    return reinterpret_cast<const T*>(data + offsets[j]);
  }
};

// Element i of v[j] and element j of v[i] change places.
inline void transpose(Vec* v) {
  // First each four vectors' quads of lanes, as 4 x 4 matrices. Then the matrix of quads.
  const auto round = [&](int count, int step, auto pair) __attribute__((always_inline)) {
    Vec next[kLanes];
    PF_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      const int place = i / step % count, first = i - place * step;
      next[i] = pair(v + first, place);
    }
    PF_UNROLL
    for (int i = 0; i < kLanes; ++i) v[i] = next[i];
  };
  const auto zip = [](const Vec* four, int place) {
    const Vec a = four[place / 2], b = four[place / 2 + 2];
    return place % 2 == 0
               ? shuffle(a, b, [](uint32_t i) { return i % 2 * kLanes + i / 4 * 4 + i % 4 / 2; })
               : shuffle(a, b,
                         [](uint32_t i) { return i % 2 * kLanes + i / 4 * 4 + i % 4 / 2 + 2; });
  };
  const auto unzip = [](const Vec* column, int place) {
    constexpr int kHalf = (kLanes / 4 + 1) / 2;
    const Vec a = column[place % kHalf * 8], b = column[(place % kHalf * 8 + 4) % kLanes];
    return place < kHalf ? shuffle(
                               a, b, [](uint32_t i) { return i / 4 * 8 + i % 4; })
                         : shuffle(a, b, [](uint32_t i) { return i / 4 * 8 + i % 4 + 4; });
  };
  round(4, 1, zip);
  round(4, 1, zip);
  if constexpr (kLanes >= 8) round(kLanes / 4, 4, unzip);
  if constexpr (kLanes >= 16) round(kLanes / 4, 4, unzip);
}

// sums[r][c] = scale * the sum over k in `depth` of x[r][k] * w[k][c], for c from `first` to `end`,
// in the widest strips that fit. read(k, c, strip) fills an array of vectors with a strip of w.
template <int kRows, int kVectors, bool kRounds, class Read>
__attribute__((noinline)) void multiply_strips(const float* const* x, Range depth, Read read,
                                               int first, int end, float scale,
                                               float* const* sums) {
  if (depth.empty()) __builtin_unreachable();
  for (; first + kVectors * kLanes <= end; first += kVectors * kLanes) {
    Vec total[kRows][kVectors] = {};
#pragma GCC unroll 2
    for (int64_t k = depth.begin; k < depth.end; ++k) {
      Vec strip[kVectors];
      read(k, first, strip);
      PF_UNROLL
      for (int r = 0; r < kRows; ++r) {
        PF_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          total[r][v] = add_products<kRounds>(splat(x[r][k]), strip[v], total[r][v]);
        }
      }
    }
    PF_UNROLL
    for (int r = 0; r < kRows; ++r) {
      PF_UNROLL
      for (int v = 0; v < kVectors; ++v) store(sums[r] + first + v * kLanes, total[r][v] * scale);
    }
  }
  if constexpr (kVectors > 1) {
    if (first < end)
      multiply_strips<kRows, kVectors / 2, kRounds>(x, depth, read, first, end, scale, sums);
  }
}

template <class T, int kVectors>
inline void load_strip(const T* from, Vec (&strip)[kVectors]) {
  PF_UNROLL
  for (int v = 0; v < kVectors; ++v) strip[v] = load(from + v * kLanes);
}

// Keys count from the segment's start. With kRounds, the cache is bfloat16 with contiguous heads,
// queries and weights are rounded to that type, and a lane holds two neighbours along a sum.
template <bool kRounds>
class SegmentProducts {
 public:
  static int64_t bytes(int width, int capacity) {
    return 3 * kSegment * sizeof(int64_t) + 3 * capacity * width * sizeof(float);
  }

  SegmentProducts(const Attend& a, int width, int capacity, char* memory)
      : a_(a),
        width_(width),
        key_offsets_(reinterpret_cast<int64_t*>(memory)),
        value_offsets_(key_offsets_ + kSegment),
        copy_offsets_(value_offsets_ + kSegment),
        panels_(reinterpret_cast<float*>(copy_offsets_ + kSegment)),
        value_copies_(panels_ + capacity * width),
        key_copies_(value_copies_ + capacity * width) {}

  // Finds the slots of the keys `seen`. The nearest one stands in for those that fill a vector.
  void locate(int sequence, int origin, Range seen) {
    seen_ = seen;
    const int size = element_size(a_.cache.dtype);
    const Range padded = seen.whole_vectors();
    for (int j = padded.begin; j < padded.end; ++j) {
      const int position = origin + std::clamp(j, seen.begin, seen.end - 1);
      const int slot = a_.visible.slots.find(sequence, position);
      key_offsets_[j] = a_.cache.keys.start(slot, 0, position) * size;
      value_offsets_[j] = a_.cache.values.start(slot, 0, position) * size;
      copy_offsets_[j] = j * width_ * sizeof(float);
    }
    const int slot = a_.visible.slots.find(sequence, origin + seen.begin);
    key_head_stride_ = a_.cache.keys.head_stride(slot);
    value_head_stride_ = a_.cache.values.head_stride(slot);
  }

  // Turns to one of the `heads` that the thread reads in order. Several tiles share copies of it.
  void open(int head, Range heads, int tiles) {
    const Plane &keys = a_.cache.keys, &values = a_.cache.values;
    keys_ = vectors_at(keys, key_offsets_, head * key_head_stride_);
    values_ = vectors_at(values, value_offsets_, head * value_head_stride_);
    // After the last head, the thread most likely goes on with the next segment.
    const int64_t next_segment = seen_.end == kSegment ? kSegment * keys.strides.position : 0;
    next_keys_ = vectors_at(keys, key_offsets_,
                            head + 1 < heads.end ? (head + 1) * key_head_stride_
                                                 : heads.begin * key_head_stride_ + next_segment);
    const bool in_place = keys.chunk == width_ && values.chunk == width_;
    streams_ = tiles == 1 && in_place;
    if (streams_) return;
    if (!in_place) keys_ = widen_all(keys, keys_, key_copies_);
    transpose_keys(seen_.whole_vectors(), panels_);
    if constexpr (kRounds) return pair_all_values();
    widen_all(values, values_, value_copies_);
  }

  // Writes scores [kRows, kScoreStride] for the keys `padded`, which are whole vectors.
  template <int kRows>
  void score(const float* const* queries, Range padded, float* scores) const {
    const float* x[kRows];
    for (int r = 0; r < kRows; ++r) x[r] = as_operand(queries[r], {0, width_}, r);
    for (int first = padded.begin / kPanel * kPanel; first < padded.end; first += kPanel) {
      const Range part = padded.within({first, first + kPanel});
      // A lone tile uses each panel once, so all share one place in the L1 cache.
      if (streams_) transpose_keys({part.begin - first, part.end - first}, panels_, first);
      const float* panel = panels_ + (streams_ ? 0 : first * width_ / kPerLane);
      float* sums[kRows];
      for (int r = 0; r < kRows; ++r) sums[r] = scores + r * kScoreStride + first;
      multiply_strips<kRows, tile_vectors(kRows), kRounds>(
          x, {0, a_.cache.head_size / kPerLane}, rows_of(panel, kPanel), part.begin - first,
          part.end - first, a_.scale, sums);
    }
  }

  // Writes each row's sum of the values `keys`, times its `weights` [kRows, kScoreStride]. A lone
  // tile prefetches the next keys meanwhile.
  template <int kRows>
  void sum_values(Range keys, const float* weights, float* const* sums) const {
    const float* x[kRows];
    for (int r = 0; r < kRows; ++r) x[r] = as_operand(weights + r * kScoreStride, keys, r);
    const Range depth{keys.begin / kPerLane, ceil_div(keys.end, kPerLane)};
    const auto multiply = [&](auto read) {
      multiply_strips<kRows, tile_vectors(kRows), kRounds>(x, depth, read, 0, width_, 1, sums);
    };
    // A lone row must meet no value beyond its own, as it would in a copy of pairs.
    if (!streams_ && !(kRounds && kRows == 1)) return multiply(rows_of(value_copies_, width_));
    if constexpr (kRounds) {
      multiply([values = values_, next = next_keys_, keys](int k, int column, auto& strip) {
        const int first = std::max(2 * k, keys.begin), second = std::min(2 * k + 1, keys.end - 1);
        for (const int j : {first, second})
          prefetch_bytes(next.at<BFloat>(j) + column, std::size(strip) * kLanes * sizeof(BFloat));
        PF_UNROLL
        for (Vec& each : strip) {
          each = load_paired(values.at<BFloat>(first) + column, values.at<BFloat>(second) + column);
          column += kLanes;
        }
      });
    } else {
      with_type(values_.dtype, [&](auto type) {
        multiply([values = values_, next = next_keys_](int64_t j, int column, auto& strip) {
          using T = decltype(type);
          prefetch_bytes(next.at<T>(j) + column, std::size(strip) * kLanes * sizeof(T));
          load_strip(values.at<T>(j) + column, strip);
        });
      });
    }
  }

 private:
  static constexpr int kPerLane = kRounds ? 2 : 1;

  static auto rows_of(const float* matrix, int stride) {
    return [=](int64_t k, int column, auto& strip) {
      load_strip(matrix + k * stride + column, strip);
    };
  }

  static void prefetch_bytes(const void* from, int bytes) {
    for (int at = 0; at < bytes; at += kLine) prefetch(static_cast<const char*>(from) + at);
  }

  static Vec load_paired(const BFloat* first, const BFloat* second) {
    return Vec(Bits(load(first)) >> 16 | Bits(load(second)));
  }

  // The elements `used` of a tile's row r, as the left side of a product.
  const float* as_operand(const float* x, Range used, int r) const {
    if constexpr (kRounds) {
      // Rounded keys need no copies, so their room is free.
      float* rounded = key_copies_ + r * (std::max(width_, kSegment) / 2 + kLanes);
      for (int i = used.begin - used.begin % (2 * kLanes); i < used.end; i += 2 * kLanes) {
        store(rounded + i / 2, round_to_bfloat16(load(x + i), load(x + i + kLanes)));
      }
      return rounded;
    }
    return x;
  }

  Vectors vectors_at(const Plane& plane, const int64_t* offsets, int64_t element) const {
    const int dtype = a_.cache.dtype;
    return {static_cast<const char*>(plane.data) + element * element_size(dtype), offsets, dtype};
  }

  // Makes neighbouring float32 copies, padded with zeros to whole vectors. Meanwhile the next keys
  // are prefetched.
  Vectors widen_all(const Plane& plane, Vectors from, float* copies) const {
    const int size = a_.cache.head_size, width = width_;
    const Range padded = seen_.whole_vectors();
    with_type(from.dtype, [&](auto type) {
      for (int j = padded.begin; j < padded.end; ++j) {
        const auto* vector = from.at<decltype(type)>(j);
        float* to = copies + j * width;
        if (plane.chunk == width) {
          prefetch_bytes(next_keys_.at<char>(j), width * sizeof type);
          for (int i = 0; i < width; i += kLanes) store(to + i, load(vector + i));
          continue;
        }
        for (int i = 0; i < size; i += plane.chunk, vector += plane.chunk_stride) {
          for (int e = 0; e < plane.chunk; ++e) to[i + e] = widen(vector[e]);
        }
        std::fill(to + size, to + width, 0.0f);
      }
    });
    return {reinterpret_cast<const char*>(copies), copy_offsets_, PF_FLOAT32};
  }

  void pair_all_values() const {
    const int width = width_;
    const Range padded = seen_.whole_vectors();
    for (int j = padded.begin; j < padded.end; j += 2) {
      for (const int each : {j, j + 1})
        prefetch_bytes(next_keys_.at<char>(each), width * sizeof(BFloat));
      const BFloat *first = values_.at<BFloat>(j), *second = values_.at<BFloat>(j + 1);
      float* to = value_copies_ + j / 2 * width;
      for (int i = 0; i < width; i += kLanes) store(to + i, load_paired(first + i, second + i));
    }
  }

  // Writes the keys `first` + `which` into panels [lanes of a key, kPanel], from `panels` on.
  // Meanwhile their values are prefetched.
  void transpose_keys(Range which, float* panels, int first = 0) const {
    const int lanes = width_ / kPerLane;
    const Vectors keys = keys_, values = values_;
    // A pair of bfloat16 moves as a float does.
    with_type(kRounds ? PF_FLOAT32 : keys.dtype, [&](auto type) {
      using T = decltype(type);
      for (int j = which.begin; j < which.end; j += kLanes) {
        float* to = panels + j / kPanel * kPanel * lanes + j % kPanel;
        for (int at = 0; at < lanes; at += kLanes, to += kLanes * kPanel) {
          Vec v[kLanes];
          PF_UNROLL
          for (int i = 0; i < kLanes; ++i) v[i] = load(keys.at<T>(first + j + i) + at);
          if (at * sizeof(T) % kLine == 0) {
            PF_UNROLL
            for (int i = 0; i < kLanes; ++i) prefetch(values.at<T>(first + j + i) + at);
          }
          transpose(v);
          PF_UNROLL
          for (int i = 0; i < kLanes; ++i) store(to + i * kPanel, v[i]);
        }
      }
    });
  }

  const Attend& a_;
  const int width_;  // The head size, in whole vectors.
  int64_t *const key_offsets_, *const value_offsets_, *const copy_offsets_;  // [kSegment]
  float *const panels_, *const value_copies_, *const key_copies_;            // [capacity * width]

  Range seen_{};
  int64_t key_head_stride_ = 0, value_head_stride_ = 0;
  Vectors keys_{}, values_{}, next_keys_{};
  bool streams_ = false;  // One tile reads the cache in place.
};

}  // namespace pf::cpu::PF_ISA
