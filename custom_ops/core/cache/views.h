// The caller's dense tensors, seen as the masks, caches and token rows that kernels take.
#pragma once

#include "core/model/model.h"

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

struct Caches {
  std::vector<KeyValues> list;
  std::optional<int> self_capacity, memory_capacity;
};

// The records after the first give one cache for each attention, or there are none.
Caches view_caches(std::vector<Record>& records, TensorList& inputs,
                   const std::vector<const Attention*>& attentions, int batch);

// Where each row of a [batch, width] grid of tokens stands.
struct Grid {
  std::vector<int32_t> entry, position;

  Grid(int batch, int width, int first_position);
};

// All that can be checked without a download: the dtype, and one length per batch entry.
void require_lengths(const std::string& noun, const Tensor& lengths, int batch);

// One length per batch entry, each from 1 to `width`; without a tensor, all are `width`.
std::vector<int32_t> read_lengths(Backend& backend, const std::string& noun, const Tensor* lengths,
                                  int batch, int width);

void require_token(int64_t id, int vocabulary, const char* what, int row, int column);

}  // namespace pf
