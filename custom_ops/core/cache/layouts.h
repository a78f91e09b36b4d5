// The layouts of the caches that the engine owns. Callers' caches are in views.h.
#pragma once

#include <algorithm>

#include "core/base/arena.h"
#include "core/model/model.h"

namespace pf {

// Takes room for `elements` keys, and as many values.
inline KeyValues take_cache(const Attention& a, int64_t elements, CacheStrides strides,
                            Arena& arena) {
  char* keys = arena.take<char>({elements, element_size(a.cache_dtype)});
  char* values = arena.take<char>({elements, element_size(a.cache_dtype)});
  return a.view(keys, values, a.cache_dtype, strides);
}

// [head, slot, element], for sequences of known length that lie end to end. A sequence's number is
// that of its first slot.
inline KeyValues lay_out_packed_cache(const Attention& a, int slots, Arena& arena) {
  const int64_t size = a.head_size;
  return take_cache(a, product({a.cache_heads, slots, size}) + kStridePadding,
                    {.sequence = size, .head = size * slots, .position = size}, arena);
}

// [position, beam, head, element], so the pages of positions that no beam reaches stay untouched.
// Positions that would crowd into few sets of the processor's cache get a cache line between them.
// SlotRecycler needs all slots evenly spaced, so a recycled cache pads each slot instead.
inline KeyValues lay_out_self_cache(const Attention& a, int beams, int positions, bool recycled,
                                    Arena& arena) {
  const int64_t line = 64 / element_size(a.cache_dtype);
  const int64_t slot = a.cache_width() + (recycled ? line : 0);
  const int64_t used = product({beams, slot});
  const int64_t all_beams = used + (used % (4 * line) == 0 && !recycled ? line : 0);
  return take_cache(a, product({positions, all_beams}),
                    {.sequence = slot, .head = a.head_size, .position = all_beams}, arena);
}

// The slots that a sequence of `positions` tokens needs. A pass writes all its tokens, at most
// `pass_tokens` of one sequence, before its first one reads its window.
inline int slots_needed(const Attention& a, int positions, int pass_tokens) {
  if (a.window == 0) return positions;
  return std::min<int64_t>(positions, int64_t{a.window} + pass_tokens - 1);
}

// Makes the positions of each sequence wrap around after `slots`.
inline KeyValues as_ring(KeyValues cache, int slots) {
  cache.keys.ring = cache.values.ring = slots;
  return cache;
}

}  // namespace pf
