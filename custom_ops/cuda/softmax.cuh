// Softmax in a single pass.
#pragma once

#include <float.h>

#include "cuda/device.cuh"

namespace pf::cuda {

// Keeps the largest score so far and the sum of e^(score - largest), so no score need be stored.
struct RunningSoftmax {
  // `largest` starts finite, so that scores of -infinity get a weight of zero instead of NaN.
  float largest = -FLT_MAX, total = 0;

  // Raises `largest` to `score`. Returns the factor by which earlier weighted sums must shrink.
  PF_DEVICE float raise(float score) {
    const float before = largest;
    largest = fmaxf(largest, score);
    const float shrink = expf(before - largest);
    total *= shrink;
    return shrink;
  }

  PF_DEVICE float weight(float score) const { return expf(score - largest); }
  PF_DEVICE float normalise(float weighted) const { return total == 0 ? 0 : weighted / total; }
};

}  // namespace pf::cuda
