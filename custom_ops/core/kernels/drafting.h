// The contracts of the kernels that only drafts use. Their results need only be near, since every
// draft is verified. A back end has them if its max_draft_tokens is above zero.
#pragma once

#include "core/kernels/kernels.h"

namespace pf {

// Writes a packed float matrix into the memory of an int4 one of the same shape.
struct Quantise {
  Matrix from, to;
};

// A head's weights in 4 bits, laid out so that reading some of its rows skips the others' memory.
// The columns are cut into strips, and a strip into spans of two panels.
struct Sketch {
  static constexpr int kSpan = 2 * kPanel, kSpans = 16, kStrip = kSpans * kSpan;
  static constexpr int kWords = kSpan / 8;

  // One row of a strip. Column j * kWords + w of a span is low + step * (nibble j of word w).
  struct Row {
    float low[kSpans], step[kSpans];
    uint32_t words[kSpans][kWords];
  };

  Matrix weight;  // The head's own: packed floats.
  Row* rows;      // [strips, in]
  float* spread;  // [in]: the sum of a row's steps, which says how much its input matters.

  int strips() const { return ceil_div(weight.out, kStrip); }
};

// The logits scale * x @ weight + bias of the panels that seem to hold the largest ones,
// soft-capped as in Linear, and -infinity for the others. The sketch and the inputs that matter
// most choose them.
struct Shortlist {
  const float* x;  // [in]
  float* y;        // [out], and room up to a whole panel
  Sketch sketch;
  const float* bias;  // [out], or null
  float scale, cap;
};

}  // namespace pf
