// A score and its index as one integer, so that every back end ranks ties alike.
#pragma once

#include <string.h>

#include "core/base/basics.h"

namespace pf {

// The key is larger for a higher score and, among equal scores, for a lower index. It is never 0.
PF_SHARED uint64_t sort_key(float score, int index) {
  score += 0.0f;  // The sum turns -0 into 0.
  uint32_t bits;
  memcpy(&bits, &score, sizeof bits);
  const uint32_t ordered = bits >> 31 ? ~bits : bits | 0x80000000u;
  return uint64_t{ordered} << 32 | ~static_cast<uint32_t>(index);
}

// The key 0 stands for nothing, and gives -1.
PF_SHARED int index_of(uint64_t key) { return static_cast<int>(~static_cast<uint32_t>(key)); }

PF_SHARED float score_of(uint64_t key) {
  const uint32_t ordered = key >> 32, bits = ordered >> 31 ? ordered & 0x7fffffffu : ~ordered;
  float score;
  memcpy(&score, &bits, sizeof score);
  return score;
}

}  // namespace pf
