// The layouts of the caches that the engine owns. Callers' caches are in views.h.
#pragma once

#include <algorithm>

#include "core/base/arena.h"
#include "core/cache/kv_pool.h"
#include "core/model/model.h"

namespace pf {

inline PoolPart part_of(const Attention& a) {
  return a.cross ? kMemoryPart : a.window > 0 ? kSlidingPart : kFullPart;
}

inline PoolShape pool_shape(const Stack& decoder) {
  PoolShape shape{.element_bytes = element_size(decoder.cache_dtype)};
  for (const Attention* a : decoder.attentions()) {
    shape.slot_bytes[part_of(*a)] += int64_t{2} * a->cache_width() * shape.element_bytes;
    shape.window = std::max(shape.window, a->window);
  }
  return shape;
}

// One cache for each attention. `blocks` has the pool's lists, in back-end memory.
inline std::vector<KeyValues> view_pool(const Stack& decoder, const PoolBlock* const* blocks) {
  void* origin = reinterpret_cast<void*>(KvPool::kOrigin);
  std::vector<KeyValues> caches;
  int64_t earlier[kPoolParts] = {};
  for (const Attention* a : decoder.attentions()) {
    KeyValues& cache = caches.emplace_back(a->view(origin, origin, a->cache_dtype, {}));
    for (Plane* plane : {&cache.keys, &cache.values}) {
      plane->paged = !a->cross;
      plane->blocks = blocks[part_of(*a)];
      plane->earlier = earlier[part_of(*a)];
      earlier[part_of(*a)] += a->cache_width();
    }
  }
  return caches;
}

// [head, slot, element], for sequences of known length that lie end to end. A sequence's number is
// that of its first slot.
inline KeyValues lay_out_packed_cache(const Attention& a, int slots, Arena& arena) {
  const int64_t size = a.head_size;
  const int64_t elements = product({a.cache_heads, slots, size}) + kStridePadding;
  char* keys = arena.take<char>({elements, element_size(a.cache_dtype)});
  char* values = arena.take<char>({elements, element_size(a.cache_dtype)});
  return a.view(keys, values, a.cache_dtype,
                {.sequence = size, .head = size * slots, .position = size});
}

// A packed cache for one sequence of `positions` tokens at a time, or for several that fit in one
// pass. A sliding layer's is a ring: a pass writes all its tokens, at most `pass_tokens`, before
// its first one reads its window.
inline KeyValues lay_out_self_cache(const Attention& a, int positions, int pass_tokens,
                                    Arena& arena) {
  if (a.window == 0) return lay_out_packed_cache(a, positions, arena);
  const int slots = std::min<int64_t>(positions, int64_t{a.window} + pass_tokens - 1);
  KeyValues cache = lay_out_packed_cache(a, slots, arena);
  cache.keys.ring = cache.values.ring = slots;
  return cache;
}

}  // namespace pf
