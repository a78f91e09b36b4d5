// The contracts of the attention kernels, under the conventions of kernels.h.
#pragma once

#include "core/kernels/kernels.h"

namespace pf {

struct CacheStrides {
  int64_t sequence = 0, head = 0, position = 0;
};

// A pool gives out slots in pages of this many. Slot s lies in page s / kPageSlots.
constexpr int kPageSlots = 8;

// A piece of a pool's memory: [attention, keys or values, head, slot, element].
struct PoolBlock {
  int64_t offset = 0;  // In elements, from Plane::data.
  int64_t slots = 0;
};

// Either the keys or the values of one attention's cache. A head's elements lie in chunks of
// `chunk`, `chunk_stride` apart. Only PaddleNLP's batch-major keys have several chunks per head.
struct Plane {
  void* data = nullptr;
  CacheStrides strides{};
  int chunk = 0;
  int64_t chunk_stride = 0;
  // A sliding layer's cache may be a ring of so many slots, where a position overwrites an old one.
  uint32_t ring = UINT32_MAX;
  // In a pool, the strides are unused. The `sequence` of the functions below is a slot if the
  // blocks are pages, and otherwise a block, which holds all positions.
  bool paged = false;
  const PoolBlock* blocks = nullptr;
  int64_t earlier = 0;  // The elements that a slot has in the planes before this one.

  PF_SHARED const PoolBlock& block_of(uint32_t sequence) const {
    return blocks[paged ? sequence / kPageSlots : sequence];
  }
  PF_SHARED int64_t head_stride(int sequence) const {
    return blocks ? chunk * block_of(sequence).slots : strides.head;
  }
  PF_SHARED int64_t start(int sequence, int head, int position) const {
    if (blocks) {
      const PoolBlock block = block_of(sequence);
      const int64_t within = paged ? uint32_t(sequence) % kPageSlots : position;
      return block.offset + (earlier + head * chunk) * block.slots + within * chunk;
    }
    uint32_t slot = position;
    if (slot >= ring) slot %= ring;
    return sequence * strides.sequence + head * strides.head + slot * strides.position;
  }
  PF_SHARED int64_t within(int element) const {
    return element < chunk ? element : element / chunk * chunk_stride + element % chunk;
  }
};

struct KeyValues {
  Plane keys, values;
  int dtype = PF_FLOAT32;
  int heads = 0, head_size = 0;

  PF_SHARED bool has_contiguous_heads() const {
    return keys.chunk == head_size && values.chunk == head_size;
  }

  // The least magnitude that a 16-bit cache would round to infinity.
  PF_SHARED float overflow() const { return dtype == PF_FLOAT16 ? 65520.0f : 0x1.ffp127f; }

  // What is rounded and stored for x. An infinite key could get a weight of zero, or a finite score
  // under a soft cap, and so go unnoticed. A NaN always reaches the logits, where it is an error.
  PF_SHARED float storable(float x) const {
    return dtype == PF_FLOAT32 || fabsf(x) < overflow() ? x : NAN;
  }
};

// One table for each sequence, or null. With tables, a sequence's position j is stored as that of
// the sequence tables[sequence][j]. In a pool's pages, that number is its slot.
struct SlotTables {
  const int32_t* const* tables = nullptr;

  PF_SHARED int find(int sequence, int position) const {
    return tables ? tables[sequence][position] : sequence;
  }
};

// Writes row r of keys and values [rows, heads * head_size] at (sequence[r], position[r]). Each
// element is made storable, and rounded to nearest. A row whose sequence is negative is skipped.
struct Append {
  Rows keys, values;
  int rows;
  const int32_t* sequence;
  const int32_t* position;
  KeyValues cache;
  SlotTables slots{};
};

// A term that is added to the attention scores. Row r is query r % queries of batch entry
// r / queries. A stride of zero broadcasts.
struct Mask {
  const float* data = nullptr;
  int queries = 1;
  int64_t batch_stride = 0, head_stride = 0, query_stride = 0, key_stride = 0;

  PF_SHARED const float* row(int r, int head) const {
    return data + r / queries * batch_stride + head * head_stride + r % queries * query_stride;
  }
};

// Row r sees the keys at positions [0, count[r]) of sequence[r].
struct VisibleKeys {
  const int32_t* sequence = nullptr;
  const int32_t* count = nullptr;
  int max_keys = 0;  // No row sees more.
  SlotTables slots{};
  Mask mask{};
  bool is_prefill = false;              // A hint that many neighbouring rows are of one sequence.
  bool one_token_per_sequence = false;  // A promise that no row sees a key that another row writes.
};

// shortened[r] = min(visible[r], lengths[r / tokens]). The host may not have checked the lengths,
// so a row whose length is not from 1 to `max_keys` sees no key, and its row of x becomes NaN.
struct ApplyLengths {
  Rows x;
  int rows, width, tokens, max_keys;
  const void* lengths;  // [rows / tokens]
  int dtype;            // The lengths are int32 or int64.
  const int32_t* visible;
  int32_t* shortened;

  // Computes the part of one row that falls to `lane`, one of `lanes` cooperating threads.
  PF_SHARED void apply(int row, int lane, int lanes) const {
    const int64_t length = dtype == PF_INT64 ? static_cast<const int64_t*>(lengths)[row / tokens]
                                             : static_cast<const int32_t*>(lengths)[row / tokens];
    const int keys = length >= 1 && length <= max_keys ? static_cast<int>(length) : 0;
    if (lane == 0) shortened[row] = keys < visible[row] ? keys : visible[row];
    if (keys > 0) return;
    for (int i = lane; i < width; i += lanes) x[row][i] = NAN;
  }
};

// A score term that depends on key position - query position, clamped to [-reach, reach].
struct DistanceBias {
  const float* data = nullptr;  // [heads, 2 * reach + 1], or null
  int reach = 0;

  PF_SHARED float at(int head, int distance) const {
    const int clamped = distance < -reach ? -reach : distance > reach ? reach : distance;
    return data[int64_t{head} * (2 * reach + 1) + reach + clamped];
  }
};

// y = softmax(cap(scale * queries . keys) + bias + mask) @ values, per head. Query head h reads
// the cache's head cache_head(h). A row that sees no key, or only keys at -infinity, gets zeros.
struct Attend {
  Rows queries, y;  // [rows, heads * head_size]
  int rows, heads;
  float scale;
  KeyValues cache;
  VisibleKeys visible;
  const int32_t* position;  // [rows]: each query's place among its sequence's keys
  DistanceBias bias;
  int window = 0;  // Above 0, a row sees no key before its position - window + 1.
  float cap = 0;   // As in Linear.
  // With a bfloat16 cache, a CPU may round the queries and the softmax's weights to that type.
  bool rounds_inputs = false;

  PF_SHARED int cache_head(int head) const { return head / (heads / cache.heads); }
  PF_SHARED int first_key(int row) const {
    return window > 0 && position[row] >= window ? position[row] - window + 1 : 0;
  }
  PF_SHARED float score_offset(int row, int head, int key) const {
    const Mask& mask = visible.mask;
    const float masked = mask.data ? mask.row(row, head)[key * mask.key_stride] : 0;
    return masked + (bias.data ? bias.at(head, key - position[row]) : 0);
  }
};

// Writes the softmax of an Attend that has contiguous heads and no bias, mask, window or
// slot tables. Row r's head h goes to row first_row[r] + h * head_stride of `probabilities`.
struct AttentionProbabilities {
  Attend attention;
  Rows probabilities;
  const int32_t* first_row;
  int head_stride;
};

// Both back ends compute AttentionProbabilities with this, on a ThreadGroup (see search/search.h).
// It runs only on request, so it is not tuned. key_at(i) widens element i of the cache's keys.
template <class KeyAt, class ThreadGroup>
PF_SHARED void head_probabilities(const AttentionProbabilities& w, int row, int head, KeyAt key_at,
                                  ThreadGroup group) {
  const Attend& a = w.attention;
  const int size = a.cache.head_size, visible = a.visible.count[row];
  float* p = w.probabilities[w.first_row[row] + int64_t{head} * w.head_stride];
  const float* query = a.queries[row] + head * size;
  for (int j = group.rank; j < visible; j += group.size) {
    const int64_t key = a.cache.keys.start(a.visible.sequence[row], a.cache_head(head), j);
    float score = 0;
    for (int i = 0; i < size; ++i) score += query[i] * key_at(key + i);
    p[j] = soft_capped(score * a.scale, a.cap);
  }
  group.sync();
  float largest = -kInfinity, total = 0;
  for (int j = 0; j < visible; ++j) largest = fmaxf(largest, p[j]);
  for (int j = 0; j < visible; ++j) total += expf(p[j] - largest);
  group.sync();
  for (int j = group.rank; j < visible; j += group.size) p[j] = expf(p[j] - largest) / total;
}

}  // namespace pf
