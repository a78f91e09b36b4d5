// The kernel `attention_probabilities`, for a ThreadGroup as in search/search.h. It runs only on
// request, so it is plain.
#pragma once

#include "core/kernels/kernels.h"

namespace pf {

template <class ThreadGroup>
PF_SHARED void head_probabilities(const AttentionProbabilities& w, int row, int head,
                                  ThreadGroup group) {
  const Attend& a = w.attention;
  const int size = a.cache.head_size, visible = a.span.visible[row];
  const int cache_head = head / (a.heads / a.cache.heads);
  float* p = w.probabilities[w.first_row[row] + int64_t{head} * w.head_stride];
  const float* query = a.queries[row] + head * size;
  for (int j = group.rank; j < visible; j += group.size) {
    const float* key = static_cast<const float*>(a.cache.keys.data) +
                       a.cache.keys.start(a.span.sequence[row], cache_head, j);
    float score = 0;
    for (int i = 0; i < size; ++i) score += query[i] * key[i];
    p[j] = a.capped(score * a.scale);
  }
  group.sync();
  float largest = -kInfinity, total = 0;
  for (int j = 0; j < visible; ++j) largest = fmaxf(largest, p[j]);
  for (int j = 0; j < visible; ++j) total += expf(p[j] - largest);
  group.sync();
  for (int j = group.rank; j < visible; j += group.size) p[j] = expf(p[j] - largest) / total;
}

}  // namespace pf
