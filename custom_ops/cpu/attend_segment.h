// The softmax of tiles of queries over one segment of their keys, and its merging with the others.
#pragma once

#include <algorithm>
#include <cmath>

#include "cpu/attend_products.h"

namespace pf::cpu::PF_ISA {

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

// One thread's work on a segment. Keys count from the segment's start.
template <bool kRounds>
class SegmentAttention {
 public:
  // `capacity` is the most keys of a segment, in whole panels.
  static int64_t bytes(int width, int capacity) {
    return own_bytes(width) + SegmentProducts<kRounds>::bytes(width, capacity);
  }

  SegmentAttention(const Attend& a, int width, int capacity, char* memory)
      : a_(a),
        width_(width),
        scores_(reinterpret_cast<float*>(memory)),
        later_(scores_ + kFloatTileRows * kScoreStride),
        products_(a, width, capacity, memory + own_bytes(width)) {}

  // Merges the segment that starts at `origin` into the partials of the queries that read the
  // cache's `heads`. The rows must have the same slots there.
  void attend(Range rows, Range heads, int origin, const Partials& partials) {
    rows_ = rows, origin_ = origin;
    const Range seen = seen_by(rows);
    if (seen.empty()) return;
    products_.locate(a_.visible.sequence[rows.begin], origin, seen);
    const int group = a_.heads / a_.cache.heads;
    const Tiling tiling(rows.size() * group, kFloatTileRows);
    for (int head = heads.begin; head < heads.end; ++head) {
      products_.open(head, heads, tiling.tiles);
      for (int tile = 0, first = 0; tile < tiling.tiles; first += tiling.rows(tile++)) {
        with_rows<kFloatTileRows>(tiling.rows(tile), [&](auto height) {
          attend_tile<height()>(first, group, head, partials);
        });
      }
    }
  }

 private:
  static int64_t own_bytes(int width) {
    return sizeof(float) * kFloatTileRows * (kScoreStride + Partial::floats(width));
  }

  Range seen_by(Range rows) const {
    const Range keys = visible_keys(a_, rows).within({origin_, origin_ + kSegment});
    return {keys.begin - origin_, keys.end - origin_};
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
    Vec largest[kRows], total[kRows];
    PF_UNROLL
    for (int r = 0; r < kRows; ++r) largest[r] = splat(-__FLT_MAX__), total[r] = Vec{};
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

  bool has_nan(const float* sums) const {
    Vec all{};
    for (int i = 0; i < width_; i += kLanes) all += load(sums + i);
    return std::isnan(sum_of(all));
  }

  // The queries of one cache head are numbered by row, and then by their head within its group.
  template <int kRows>
  void attend_tile(int first_query, int group, int cache_head, const Partials& partials) const {
    const int size = a_.cache.head_size;
    int rows[kRows], heads[kRows];
    const float* queries[kRows];
    Range own[kRows];
    for (int r = 0, row = rows_.begin + first_query / group, member = first_query % group;
         r < kRows; ++r) {
      rows[r] = row;
      heads[r] = cache_head * group + member;
      queries[r] = a_.queries[row] + heads[r] * size;
      own[r] = seen_by({row, row + 1});
      if (++member == group) member = 0, ++row;
    }
    const Range keys = seen_by({rows[0], rows[kRows - 1] + 1}), padded = keys.whole_vectors();
    if (keys.empty()) return;
    // Among many tiles, the next one's queries and this one's results are far from this core.
    for (int r = 0; r < kRows && rows[kRows - 1] + 1 < rows_.end; ++r) {
      const int later = std::min(rows[r] + ceil_div(kRows, group), rows_.end - 1);
      const float *query = a_.queries[later] + heads[r] * size,
                  *y = a_.y[rows[r]] + heads[r] * size;
      const Partial partial = partials.at(rows[r], heads[r]);
      __builtin_prefetch(&partial.total());
      for (int i = 0; i < size; i += kLine / 4) {
        __builtin_prefetch(query + i);
        __builtin_prefetch(partial.sums + i);
        if (own[r].end < kSegment) __builtin_prefetch(y + i, 1, 2);
      }
    }
    products_.template score<kRows>(queries, padded, scores_);
    float *earlier[kRows], *sums[kRows];
    for (int r = 0; r < kRows; ++r) {
      adjust(rows[r], heads[r], scores_ + r * kScoreStride, own[r], padded);
      const Partial partial = partials.at(rows[r], heads[r]);
      earlier[r] = partial.sums;
      sums[r] = partial.empty() ? partial.sums : later_ + r * Partial::floats(width_);
    }
    softmax<kRows>(padded, sums);
    products_.template sum_values<kRows>(keys, scores_, sums);
    const Range read = kRounds ? Range{keys.begin & ~1, round_up(keys.end, 2)} : keys;
    for (int r = 0; r < kRows; ++r) {
      // A weight of zero does not cancel a NaN among the values that only the other rows see.
      if (!own[r].empty() && own[r].size() < read.size() && has_nan(sums[r])) {
        products_.template sum_values<1>(own[r], scores_ + r * kScoreStride, sums + r);
      }
      if (sums[r] != earlier[r]) Partial{earlier[r], width_}.merge({sums[r], width_});
    }
  }

  const Attend& a_;
  const int width_;      // The head size, in whole vectors.
  float* const scores_;  // [kFloatTileRows, kScoreStride]
  float* const later_;   // A tile's partials, before they are merged.
  SegmentProducts<kRounds> products_;
  Range rows_{};
  int origin_ = 0;
};

}  // namespace pf::cpu::PF_ISA
