// Attention over one segment of one head's keys. The keys are transposed as they are read, so both
// products are tiles like the linear kernel's. A score is one chain of multiply-adds over the
// head's elements, and a result one chain over the segment's keys, whatever shares their tile.
#pragma once

#include <algorithm>
#include <cmath>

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

// The positions that cover every key which some of the rows see.
inline Range visible_keys(const Attend& a, Range rows) {
  Range keys{INT32_MAX, 0};
  for (int row = rows.begin; row < rows.end; ++row) {
    keys = {std::min(keys.begin, a.first_key(row)), std::max(keys.end, a.visible.count[row])};
  }
  return keys;
}

// A view of one query's attention over some of its keys, before it is normalised.
struct Partial {
  float* sums;  // [width]: the values, each times its weight e^(score - largest)
  int width;

  static int floats(int width) { return width + 16; }
  float& largest() const { return sums[width]; }
  float& total() const { return sums[width + 1]; }  // The sum of the weights.
  bool empty() const { return total() == 0; }

  // Takes in the partial of later keys.
  void merge(Partial later) const {
    if (later.empty()) return;
    if (empty()) return void(std::copy_n(later.sums, width + 2, sums));
    const bool rises = later.largest() > largest();
    const float fade = softmax_weight(splat(-std::fabs(later.largest() - largest())))[0];
    const float factors[] = {1, fade};  // A branch here would often be mispredicted.
    const float own = factors[rises], other = factors[!rises];
    for (int i = 0; i < width; i += kLanes) {
      store(sums + i, multiply_add(load(sums + i), splat(own), load(later.sums + i) * other));
    }
    total() = total() * own + later.total() * other;
    largest() = std::max(largest(), later.largest());
  }

  void write(float* y, int size) const {
    if (empty()) return void(std::fill_n(y, size, 0.0f));
    const float scale = 1 / total();
    for (int i = 0; i < size; i += kLanes) store_first(y + i, load(sums + i) * scale, size - i);
  }
};

// The partials of some rows and heads.
struct Partials {
  float* data;
  int width;
  Range rows, heads;

  Partial at(int row, int head) const {
    const int64_t index = int64_t{row - rows.begin} * heads.size() + head - heads.begin;
    return {data + index * Partial::floats(width), width};
  }
};

// A segment's keys or values: number j has contiguous elements from data[offsets[j]] on.
struct Vectors {
  const char* data;
  const int64_t* offsets;  // In bytes.
  int dtype;

  const char* operator[](int j) const { return data + offsets[j]; }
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
// in the widest strips that fit. operand(k, c, columns) points at a strip of w.
template <int kRows, int kVectors, class Operand>
inline void multiply_strips(const float* const* x, Range depth, Operand operand, int first, int end,
                            float scale, float* const* sums) {
  if (depth.empty()) __builtin_unreachable();
  for (; first + kVectors * kLanes <= end; first += kVectors * kLanes) {
    Vec total[kRows][kVectors] = {};
#pragma GCC unroll 2
    for (int64_t k = depth.begin; k < depth.end; ++k) {
      const auto* strip = operand(k, first, kVectors * kLanes);
      PF_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Vec part = load(strip + v * kLanes);
        PF_UNROLL
        for (int r = 0; r < kRows; ++r) {
          total[r][v] = multiply_add(splat(x[r][k]), part, total[r][v]);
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
    multiply_strips<kRows, kVectors / 2>(x, depth, operand, first, end, scale, sums);
  }
}

// One thread's scratch memory, and the segment that it holds. Keys count from the segment's start.
class SegmentAttention {
 public:
  // `capacity` is the most keys of a segment, in whole panels.
  static int64_t bytes(int width, int capacity) {
    return 3 * kSegment * sizeof(int64_t) +
           4 * (3 * capacity * width + kFloatTileRows * (kScoreStride + Partial::floats(width)));
  }

  SegmentAttention(const Attend& a, int width, int capacity, char* memory)
      : a_(a),
        width_(width),
        key_offsets_(reinterpret_cast<int64_t*>(memory)),
        value_offsets_(key_offsets_ + kSegment),
        copy_offsets_(value_offsets_ + kSegment),
        scores_(reinterpret_cast<float*>(copy_offsets_ + kSegment)),
        later_(scores_ + kFloatTileRows * kScoreStride),
        panels_(later_ + kFloatTileRows * Partial::floats(width)),
        value_copies_(panels_ + capacity * width),
        key_copies_(value_copies_ + capacity * width) {}

  // Finds the keys that `rows` see in the segment that starts at `origin`. The rows must have the
  // same ancestors there. Returns whether there are any.
  bool locate(Range rows, int origin) {
    rows_ = rows, origin_ = origin;
    seen_ = seen_by(rows);
    if (seen_.empty()) return false;
    const int sequence = a_.visible.sequence[rows.begin], size = element_size(a_.cache.dtype);
    const Range padded = seen_.whole_vectors();
    for (int j = padded.begin; j < padded.end; ++j) {
      const int position = origin + std::clamp(j, seen_.begin, seen_.end - 1);
      const int ancestor = a_.visible.ancestor(sequence, position);
      key_offsets_[j] = a_.cache.keys.start(ancestor, 0, position) * size;
      value_offsets_[j] = a_.cache.values.start(ancestor, 0, position) * size;
      copy_offsets_[j] = j * width_ * sizeof(float);
    }
    return true;
  }

  // Merges the segment into the partials of the queries that read the cache's `heads`.
  void attend(Range heads, const Partials& partials) {
    const Plane &keys = a_.cache.keys, &values = a_.cache.values;
    const int group = a_.heads / a_.cache.heads;
    const Tiling tiling(rows_.size() * group, kFloatTileRows);
    const bool in_place = keys.chunk == width_ && values.chunk == width_;
    for (int head = heads.begin; head < heads.end; ++head) {
      keys_ = vectors_at(keys, key_offsets_, head * keys.strides.head);
      values_ = vectors_at(values, value_offsets_, head * values.strides.head);
      // After the last head, the thread most likely goes on with the next segment.
      const int64_t next_segment = seen_.end == kSegment ? kSegment * keys.strides.position : 0;
      next_keys_ =
          vectors_at(keys, key_offsets_,
                     head + 1 < heads.end ? (head + 1) * keys.strides.head
                                          : heads.begin * keys.strides.head + next_segment);
      streams_ = tiling.tiles == 1 && in_place;
      if (!in_place) keys_ = copy(keys, keys_, key_copies_);
      if (!streams_) {
        transpose_keys(seen_.whole_vectors(), panels_);
        values_ = copy(values, values_, value_copies_);
      }
      for (int tile = 0, first = 0; tile < tiling.tiles; first += tiling.rows(tile++)) {
        with_rows<kFloatTileRows>(tiling.rows(tile), [&](auto rows) {
          attend_tile<rows()>(first, group, head, partials);
        });
      }
    }
  }

 private:
  // The padding keeps a tile's rows in different sets of the processor's cache.
  static constexpr int kScoreStride = kSegment + 16;

  Range seen_by(Range rows) const {
    const Range keys = visible_keys(a_, rows).within({origin_, origin_ + kSegment});
    return {keys.begin - origin_, keys.end - origin_};
  }

  Vectors vectors_at(const Plane& plane, const int64_t* offsets, int64_t element) const {
    const int dtype = a_.cache.dtype;
    return {static_cast<const char*>(plane.data) + element * element_size(dtype), offsets, dtype};
  }

  // Makes neighbouring float32 copies, padded with zeros to whole vectors. Meanwhile the next keys
  // are prefetched.
  Vectors copy(const Plane& plane, Vectors from, float* copies) const {
    const int size = a_.cache.head_size, width = width_;
    const Range padded = seen_.whole_vectors();
    with_type(from.dtype, [&](auto type) {
      for (int j = padded.begin; j < padded.end; ++j) {
        const auto* vector = reinterpret_cast<const decltype(type)*>(from[j]);
        float* to = copies + j * width;
        if (plane.chunk == width) {
          for (size_t at = 0; at < width * sizeof type; at += kLine) prefetch(next_keys_[j] + at);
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

  // Writes keys into panels [width, kPanel], from that of key 0 at `panels` on. Meanwhile their
  // values are prefetched.
  void transpose_keys(Range which, float* panels) const {
    const int width = width_;
    const Vectors keys = keys_, values = values_;
    with_type(keys.dtype, [&](auto type) {
      for (int j = which.begin; j < which.end; j += kLanes) {
        float* to = panels + j / kPanel * kPanel * width + j % kPanel;
        for (int at = 0; at < width; at += kLanes, to += kLanes * kPanel) {
          const int byte = at * sizeof type;
          Vec v[kLanes];
          PF_UNROLL
          for (int i = 0; i < kLanes; ++i) {
            v[i] = load(reinterpret_cast<const decltype(type)*>(keys[j + i] + byte));
          }
          if (byte % kLine == 0) {
            PF_UNROLL
            for (int i = 0; i < kLanes; ++i) prefetch(values[j + i] + byte);
          }
          transpose(v);
          PF_UNROLL
          for (int i = 0; i < kLanes; ++i) store(to + i * kPanel, v[i]);
        }
      }
    });
  }

  template <int kRows>
  void score(const float* const* queries, Range padded) const {
    for (int first = padded.begin / kPanel * kPanel; first < padded.end; first += kPanel) {
      const Range part = padded.within({first, first + kPanel});
      // A lone tile uses each panel once, so all share one place in the L1 cache.
      if (streams_) transpose_keys(part, panels_ - first * width_);
      const float* panel = panels_ + (streams_ ? 0 : first * width_);
      float* scores[kRows];
      for (int r = 0; r < kRows; ++r) scores[r] = scores_ + r * kScoreStride + first;
      multiply_strips<kRows, tile_vectors(kRows)>(
          queries, {0, a_.cache.head_size},
          [panel](int64_t k, int column, int) { return panel + k * kPanel + column; },
          part.begin - first, part.end - first, a_.scale, scores);
    }
  }

  // Applies the cap, bias and mask to a query's scores, and hides the keys that its row cannot see.
  void adjust(int row, int head, float* scores, Range own, Range padded) const {
    if (own.empty()) own = {padded.end, padded.end};
    for (int j = padded.begin; a_.cap > 0 && j < padded.end; j += kLanes) {
      store(scores + j, soft_cap(load(scores + j), a_.cap));
    }
    std::fill(scores + padded.begin, scores + own.begin, -kInfinity);
    std::fill(scores + own.end, scores + padded.end, -kInfinity);
    if (a_.bias.data) {
      const int centre = a_.position[row] - origin_, reach = a_.bias.reach;
      const float* bias = a_.bias.data + int64_t{head} * (2 * reach + 1) + reach;
      const int near = std::clamp(centre - reach, own.begin, own.end);
      const int far = std::clamp(centre + reach, own.begin, own.end);
      for (int j = own.begin; j < near; ++j) scores[j] += bias[-reach];
      for (int j = near; j < far; ++j) scores[j] += bias[j - centre];
      for (int j = far; j < own.end; ++j) scores[j] += bias[reach];
    }
    if (const Mask& mask = a_.visible.mask; mask.data) {
      const float* terms = mask.row(row, head) + origin_ * mask.key_stride;
      for (int j = own.begin; j < own.end; ++j) scores[j] += terms[j * mask.key_stride];
    }
  }

  // Turns the tile's scores into weights. The rows go side by side, to hide each other's latency.
  template <int kRows>
  void softmax(Range padded, float* const* sums) const {
    float* const scores = scores_;
    Vec largest[kRows], total[kRows] = {};
    for (Vec& each : largest) each = splat(-__FLT_MAX__);
    for (int j = padded.begin; j < padded.end; j += kLanes) {
      PF_UNROLL
      for (int r = 0; r < kRows; ++r)
        largest[r] = max(load(scores + r * kScoreStride + j), largest[r]);
    }
    PF_UNROLL
    for (Vec& each : largest) each = splat(max_of(each));
    for (int j = padded.begin; j < padded.end; j += kLanes) {
      PF_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vec weights = softmax_weight(load(scores + r * kScoreStride + j) - largest[r]);
        store(scores + r * kScoreStride + j, weights);
        total[r] += weights;
      }
    }
    PF_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Partial partial{sums[r], width_};
      partial.largest() = largest[r][0];
      partial.total() = sum_of(total[r]);
    }
  }

  // A lone tile prefetches the next keys while it reads the values.
  template <int kRows>
  void sum_values(Range keys, const float* scores, float* const* sums) const {
    const float* weights[kRows];
    for (int r = 0; r < kRows; ++r) weights[r] = scores + r * kScoreStride;
    const auto multiply = [&](auto operand) {
      multiply_strips<kRows, tile_vectors(kRows)>(weights, keys, operand, 0, width_, 1, sums);
    };
    if (!streams_) {
      return multiply([copies = value_copies_, width = width_](int64_t j, int column, int) {
        return copies + j * width + column;
      });
    }
    with_type(values_.dtype, [&](auto type) {
      multiply([values = values_, next = next_keys_](int64_t j, int column, int columns) {
        constexpr int kSize = sizeof type;
        for (int at = 0; at < columns * kSize; at += kLine) prefetch(next[j] + column * kSize + at);
        return reinterpret_cast<const decltype(type)*>(values[j]) + column;
      });
    });
  }

  bool has_nan(const float* sums) const {
    Vec all{};
    for (int i = 0; i < width_; i += kLanes) all += load(sums + i);
    return std::isnan(sum_of(all));
  }

  // The queries of one cache head are numbered by row, and then by their head within its group.
  template <int kRows>
  void attend_tile(int first_query, int group, int cache_head, const Partials& partials) const {
    int rows[kRows], heads[kRows];
    const float* queries[kRows];
    Range own[kRows];
    for (int r = 0, row = rows_.begin + first_query / group, member = first_query % group;
         r < kRows; ++r) {
      rows[r] = row;
      heads[r] = cache_head * group + member;
      queries[r] = a_.queries[row] + heads[r] * a_.cache.head_size;
      own[r] = seen_by({row, row + 1});
      if (++member == group) member = 0, ++row;
    }
    const Range keys = seen_by({rows[0], rows[kRows - 1] + 1}), padded = keys.whole_vectors();
    if (keys.empty()) return;
    score<kRows>(queries, padded);
    float *earlier[kRows], *sums[kRows];
    for (int r = 0; r < kRows; ++r) {
      adjust(rows[r], heads[r], scores_ + r * kScoreStride, own[r], padded);
      const Partial partial = partials.at(rows[r], heads[r]);
      earlier[r] = partial.sums;
      sums[r] = partial.empty() ? partial.sums : later_ + r * Partial::floats(width_);
    }
    softmax<kRows>(padded, sums);
    sum_values<kRows>(keys, scores_, sums);
    for (int r = 0; r < kRows; ++r) {
      // A weight of zero does not cancel a NaN among the values that only the other rows see.
      if (!own[r].empty() && own[r].size() < keys.size() && has_nan(sums[r])) {
        sum_values<1>(own[r], scores_ + r * kScoreStride, sums + r);
      }
      if (sums[r] != earlier[r]) Partial{earlier[r], width_}.merge({sums[r], width_});
    }
  }

  const Attend& a_;
  const int width_;  // The head size, in whole vectors.
  int64_t *const key_offsets_, *const value_offsets_, *const copy_offsets_;  // [kSegment]
  float* const scores_;  // [kFloatTileRows, kScoreStride]
  float* const later_;   // A tile's partials, before they are merged.
  float *const panels_, *const value_copies_, *const key_copies_;  // [capacity * width]

  Range rows_{}, seen_{};
  int origin_ = 0;
  Vectors keys_{}, values_{}, next_keys_{};
  bool streams_ = false;  // One tile reads the cache in place.
};

}  // namespace pf::cpu::PF_ISA
