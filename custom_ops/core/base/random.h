// Counter-based random numbers. They are pure functions, so a device keeps no generator state.
#pragma once

#include "core/base/basics.h"

namespace pf {

// SplitMix64's output function.
PF_SHARED uint64_t mix_bits(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebull;
  return x ^ (x >> 31);
}

// The n-th random word of a seed's stream.
PF_SHARED uint64_t random_word(uint64_t seed, uint64_t n) {
  return mix_bits(mix_bits(seed) + (n + 1) * 0x9e3779b97f4a7c15ull);
}

}  // namespace pf
