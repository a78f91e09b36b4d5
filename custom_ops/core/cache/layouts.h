// The layouts of the float32 caches that the engine owns. Callers' caches are in views.h.
#pragma once

#include "core/base/arena.h"
#include "core/model/model.h"

namespace pf {

// [head, slot, element], for sequences of known length that lie end to end. A sequence's number is
// that of its first slot.
inline KeyValues lay_out_packed_cache(const Attention& a, int slots, Arena& arena) {
  const int64_t size = a.head_size;
  float* keys = arena.take<float>({product({a.cache_heads, slots, size}) + kStridePadding});
  float* values = arena.take<float>({product({a.cache_heads, slots, size}) + kStridePadding});
  return a.float32_cache(keys, values, {.sequence = size, .head = size * slots, .position = size});
}

// [position, beam, head, element], so the pages of positions that no beam reaches stay untouched.
// SlotRecycler needs all slots evenly spaced, so a recycled cache pads each slot by a cache line.
inline KeyValues lay_out_self_cache(const Attention& a, int beams, int positions, bool recycled,
                                    Arena& arena) {
  const int64_t slot = a.cache_width() + int64_t{recycled ? 16 : 0};
  const int64_t all_beams = product({beams, slot}) + (recycled ? 0 : kStridePadding);
  float* keys = arena.take<float>({positions, all_beams});
  float* values = arena.take<float>({positions, all_beams});
  return a.float32_cache(keys, values,
                         {.sequence = slot, .head = a.head_size, .position = all_beams});
}

}  // namespace pf
