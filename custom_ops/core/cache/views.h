// Checks the caller's dense tensors, and views them as the masks, caches and lengths of kernels.
#pragma once

#include "core/model/model.h"

namespace pf {

// Broadcasts `tensor` to [batch, heads, queries, keys]. A null tensor gives no mask.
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

// The row and the position of each token of a dense [batch, width] input.
struct TokenGrid {
  std::vector<int32_t> row, position;

  TokenGrid(int batch, int width, int first_position);
};

// Checks what needs no download: the dtype, and that there is one length for each row.
void require_lengths(const std::string& noun, const Tensor& lengths, int batch);

// Returns one length for each row, from 1 to `width`. Without a tensor, all are `width`.
std::vector<int32_t> read_lengths(Backend& backend, const std::string& noun, const Tensor* lengths,
                                  int batch, int width);

void require_token(int64_t id, int vocabulary, const char* what, int row, int column);

}  // namespace pf
