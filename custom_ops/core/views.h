// The caller's dense tensors, seen as the masks, caches and token rows that kernels take.
#pragma once

#include "core/backend.h"
#include "core/record.h"

namespace pf {

// `tensor`, if any, broadcast to [batch, heads, queries, keys].
Mask view_mask(Backend& backend, std::string_view name, const Tensor* tensor, int batch, int heads,
               int queries, int keys);

struct CacheView {
  KeyValues cache;
  int capacity;  // Positions per sequence.
};

// Reads the fields keys and values, each with its .layout and .plane.
CacheView view_cache(Record& record, TensorList& inputs, int batch, int heads, int head_size);

// Where each row of a [batch, width] grid of tokens stands.
struct Grid {
  std::vector<int32_t> entry, position;

  Grid(int batch, int width, int first_position);
};

// One length per batch entry, each from 1 to `width`; without a tensor, all are `width`.
std::vector<int32_t> read_lengths(Backend& backend, const Tensor* lengths, int batch, int width);

}  // namespace pf
