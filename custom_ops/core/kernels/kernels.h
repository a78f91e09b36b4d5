// The kernel contracts: what every back end computes. Pointers are back-end memory, strides count
// elements, and all sums are float32. Outputs overlap no input unless a contract says so.
#pragma once

#include <math.h>

#include "core/kernels/matrix.h"

namespace pf {

// Rows of floats, `stride` apart.
struct Rows {
  float* data = nullptr;
  int64_t stride = 0;

  PF_SHARED float* operator[](int64_t row) const { return data + row * stride; }
  PF_SHARED Rows from_column(int64_t column) const { return {data + column, stride}; }
};

enum class NormKind { kNone, kLayer, kRms };

// (x - mean) / sqrt(variance + epsilon) * gain + bias. kRms takes the mean to be zero, and kNone
// leaves x as it is.
struct Norm {
  NormKind kind = NormKind::kNone;
  float epsilon = 0;
  const float* gain = nullptr;  // [width], or null for ones
  const float* bias = nullptr;  // [width], or null for zeros
};

// y = norm(x), or y += norm(x). y may be x.
struct Normalize {
  Rows x, y;
  int rows, width;
  Norm norm;
  bool add = false;
};

// In place, on rows of query heads followed by key heads: each head is normalised, and then its
// elements j and j + head_size / 2 turn by the angle position * frequencies[j] and are scaled.
struct Rotate {
  Rows x;
  int rows, query_heads, key_heads, head_size;
  Norm query_norm, key_norm;
  const float* frequencies;  // [head_size / 2], or null for the norms alone
  float scale;
  const int32_t* position;
};

// y[r] = scale * column tokens[r] of table + positions[position[r]].
struct Embed {
  Rows y;
  int rows;
  const int32_t* tokens;
  const int32_t* position;
  Matrix table;  // [width, vocabulary], so that a tied head is the same tensor
  float scale;
  int zero_id;             // This token looks up as zeros; -1 for none.
  const float* positions;  // [n, width], or null
  // If given, row tokens[r] of these stands in for the scaled column.
  const float* vectors = nullptr;
  int first_id = 0;  // The token of the table's first column. Those outside it look up as zeros.

  // Negative for zeros.
  PF_SHARED int column_of(int token) const {
    return token == zero_id || token - first_id >= table.out ? -1 : token - first_id;
  }
};

enum class Activation { kNone, kRelu, kGelu, kGeluTanh, kSilu };
enum class Combine { kStore, kAdd, kMultiply };

PF_SHARED float combined(Combine combine, float old, float value) {
  return combine == Combine::kStore ? value : combine == Combine::kAdd ? old + value : old * value;
}

// y (=, += or *=) activation(scale * norm(x) @ weight + bias).
// On the CPU each element is summed in the order of `in`, whatever the rows and threads.
// On a GPU, many rows times 16-bit weights round norm(x) to that type, scaled to stay in range;
// with 8-bit weights, both sides are rounded to float16.
struct Linear {
  Rows x, y;
  int rows = 0;
  Norm norm;
  Matrix weight;
  const float* bias = nullptr;  // [out], or null
  float scale = 1;
  Activation activation = Activation::kNone;
  Combine combine = Combine::kStore;
  float cap = 0;                    // Above 0, the activation is followed by cap * tanh(. / cap).
  bool y_has_whole_panels = false;  // Then the columns from `out` to the panel's end may be spoilt.
};

// The rows' choices of experts. The kernel `group` sorts them by expert, in any order within one:
// each choice that has an expert becomes a sorted row.
struct Routing {
  int rows, experts, chosen;
  const int32_t* expert;  // [rows, chosen]
  const float* logit;     // [rows, chosen]
  int32_t* offsets;       // [experts + 1]: expert e has the sorted rows from offsets[e] to the next
  int32_t* sorted_row;    // [rows, chosen]: of each choice that has an expert
  int32_t* source_row;    // [rows * chosen]: whose choice each sorted row is

  PF_SHARED int choices() const { return rows * chosen; }

  // Negative for none: a router that saw NaN lists no valid expert, and LimitCapacity turns choices
  // away.
  PF_SHARED int expert_of(int choice) const {
    const int e = expert[choice];
    return e < experts && logit[choice] != -INFINITY ? e : -1;
  }
  PF_SHARED void place(int choice, int sorted) const {
    sorted_row[choice] = sorted;
    source_row[sorted] = choice / chosen;
  }
};

// A Linear that stores, without a norm, each sorted row times its expert. An expert's weights are
// read once for all its rows, and not at all if it has none. Expert e's columns start at panel
// e * ceil(out / 64) of a packed matrix, and its bias at e * out.
struct Routed {
  Linear linear;  // Of expert 0. The rows of y are the sorted ones.
  Routing routing;
  bool gathers;  // x has the source rows, not the sorted ones.

  PF_SHARED Linear linear_of(int e) const {
    Linear own = linear;
    const int out = linear.weight.out;
    own.weight = linear.weight.columns(e * ceil_div(out, kPanel), out);
    if (own.bias) own.bias += int64_t{e} * out;
    return own;
  }
};

// y[r] (= or +=) the sum of the results of row r's choices, in their order, each times its share
// e^(logit - log_sum_exp[r]). A choice without an expert has a result of zeros, so a router's NaN
// still reaches y through the share.
struct Mix {
  Rows results, y;  // The results are sorted rows.
  int width;
  Routing routing;
  const float* log_sum_exp;  // [rows]
  Combine combine;

  // The `lanes` share a row.
  PF_SHARED void apply(int row, int lane, int lanes) const {
    float* to = y[row];
    for (int i = 0; i < routing.chosen; ++i) {
      const int choice = row * routing.chosen + i;
      const float share = expf(routing.logit[choice] - log_sum_exp[row]);
      const float* from =
          routing.expert_of(choice) < 0 ? nullptr : results[routing.sorted_row[choice]];
      const bool adds = i > 0 || combine == Combine::kAdd;
      for (int c = lane; c < width; c += lanes) {
        const float value = (from ? from[c] : 0) * share;
        to[c] = adds ? to[c] + value : value;
      }
    }
  }
};

// Each expert takes the first `capacity` rows of a queue that choose it. The others' logits become
// -infinity, so their share is zero. A queue starts at a row whose queue_position is 0, and may go
// on in the next call.
struct LimitCapacity {
  int rows, experts, chosen, capacity;
  const int32_t* queue_position;  // [rows]
  const int32_t* expert;          // [rows, chosen]
  float* logit;                   // [rows, chosen]
  int32_t* taken;  // [experts]: of the last queue; read only if the first row continues it

  PF_SHARED void serve(int e) const {
    int count = queue_position[0] > 0 ? taken[e] : 0;
    for (int64_t row = 0; row < rows; ++row) {
      if (queue_position[row] == 0) count = 0;
      for (int64_t at = row * chosen; at < (row + 1) * chosen; ++at) {
        if (expert[at] == e && ++count > capacity) logit[at] = -INFINITY;
      }
    }
    taken[e] = count;
  }
};

// The keys or the values of one attention. A head's elements lie in chunks, `chunk_stride` apart;
// in every layout but PaddleNLP's batch-major keys, one chunk is the whole head.
struct Plane {
  void* data = nullptr;
  int64_t sequence_stride = 0, head_stride = 0, position_stride = 0;
  int chunk = 0;
  int64_t chunk_stride = 0;

  PF_SHARED int64_t start(int sequence, int head, int position) const {
    return sequence * sequence_stride + head * head_stride + position * position_stride;
  }
  PF_SHARED int64_t within(int element) const {
    return element < chunk ? element : element / chunk * chunk_stride + element % chunk;
  }
};

struct KeyValues {
  Plane keys, values;
  int dtype = PF_FLOAT32;
  int heads = 0, head_size = 0;
};

// Writes row r of keys and values [rows, heads * head_size] at (sequence[r], position[r]). A row
// whose sequence is negative is skipped.
struct Append {
  Rows keys, values;
  int rows;
  const int32_t* sequence;
  const int32_t* position;
  KeyValues cache;
};

// Added to the scores. Row r is query r % queries of batch entry r / queries. A stride of zero
// broadcasts.
struct Mask {
  const float* data = nullptr;
  int queries = 1;
  int64_t batch_stride = 0, head_stride = 0, query_stride = 0, key_stride = 0;

  PF_SHARED const float* row(int r, int head) const {
    return data + r / queries * batch_stride + head * head_stride + r % queries * query_stride;
  }
};

// Which keys each row sees: positions [0, visible[r]) of sequence[r]. With an ancestry table, that
// sequence's position j is stored in sequence ancestry[sequence[r] * max_keys + j].
struct VisibleKeys {
  const int32_t* sequence = nullptr;
  const int32_t* visible = nullptr;
  int max_keys = 0;  // No row sees more.
  const int32_t* ancestry = nullptr;
  Mask mask;
  bool in_runs = false;  // A hint: many neighbouring rows are of one sequence, as in a prompt.
  bool alone = false;    // A promise: no row sees a key that another row of this pass writes.

  PF_SHARED int ancestor(int own_sequence, int position) const {
    return ancestry ? ancestry[int64_t{own_sequence} * max_keys + position] : own_sequence;
  }
};

// shortened[r] = min(visible[r], lengths[r / tokens]). The host may not have seen the lengths, so a
// row whose length is not from 1 to `max_keys` sees no key, and its row of x becomes NaN.
struct ApplyLengths {
  Rows x;
  int rows, width, tokens, max_keys;
  const void* lengths;  // [rows / tokens]
  int dtype;            // Of the lengths: int32 or int64.
  const int32_t* visible;
  int32_t* shortened;

  // The `lanes` share a row.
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
// cache head h / (heads / cache.heads). A row that sees no key, or only keys at -infinity, gets
// zeros.
struct Attend {
  Rows queries, y;  // [rows, heads * head_size]
  int rows, heads;
  float scale;
  KeyValues cache;
  VisibleKeys span;
  const int32_t* position;  // of each query; read only for `bias` and `window`
  DistanceBias bias;
  int window = 0;  // Above 0, a row sees no key before its position - window + 1.
  float cap = 0;   // As in Linear.

  PF_SHARED int first_key(int row) const {
    return window > 0 && position[row] >= window ? position[row] - window + 1 : 0;
  }
  PF_SHARED float capped(float score) const { return cap > 0 ? cap * tanhf(score / cap) : score; }
  PF_SHARED float score_offset(int row, int head, int key) const {
    const float masked = span.mask.data ? span.mask.row(row, head)[key * span.mask.key_stride] : 0;
    return masked + (bias.data ? bias.at(head, key - position[row]) : 0);
  }
};

// The softmax of an Attend that has a float32 cache of whole heads and no bias, mask, window or
// ancestry. Row r's head h goes to row first_row[r] + h * head_stride.
struct AttentionProbabilities {
  Attend attention;
  Rows probabilities;
  const int32_t* first_row;
  int head_stride;
};

// Each row's log-sum-exp and its `count` largest logits, largest first and the lower id on a tie.
// Logits of -infinity are never listed: a short list is filled with id -1 and -infinity. A NaN or
// +infinity makes the log-sum-exp not finite, and leaves the list unspecified.
struct TopK {
  Rows logits;
  int rows, vocabulary, count;
  int32_t* ids;                   // [rows, count]
  float* values;                  // [rows, count]
  float* log_sum_exp;             // [rows], or null
  const float* floors = nullptr;  // [rows]: if given, a logit below its floor is not listed
  // If given, picked[r] is the logit of token wanted[r].
  const int32_t* wanted = nullptr;
  float* picked = nullptr;
};

struct Draw {
  float temperature, top_p;
  int32_t top_k;
  float uniform;  // in [0, 1)
};

// Draws one token per row from softmax(logits / temperature), kept to the top_k likeliest (0: all;
// ties stay) and then to the fewest that hold top_p of their mass. The token is the one at which
// the kept mass, in id order, passes `uniform` of its total. values - log_sum_exp is its
// log-probability before the two cuts. Overwrites the logits.
struct Sample {
  Rows logits;
  int rows, vocabulary;
  const Draw* draws;   // [rows]
  int32_t* ids;        // [rows]
  float* values;       // [rows]
  float* log_sum_exp;  // [rows]
};

// Between float dtypes, rounding to nearest even.
struct Convert {
  const void* from;
  void* to;
  int from_dtype, to_dtype;
  int64_t count;
};

constexpr int kFingerprintSize = 64;

// out[t][i] = the bits of the i-th of 64 evenly spaced elements of float tensor t or, if `whole`,
// a checksum of the i-th of its 64 stretches.
struct Fingerprint {
  const pf_tensor* tensors;
  int count;
  bool whole;
  uint32_t* out;

  // The shares of all `lanes` add up to out[t][i].
  PF_SHARED uint32_t share(int t, int i, int lane, int lanes) const {
    int64_t size = 1;
    for (int axis = 0; axis < tensors[t].rank; ++axis) size *= tensors[t].shape[axis];
    const auto of = [&](const auto* bits) -> uint32_t {
      if (!whole) return size && lane == 0 ? bits[(size - 1) * i / (kFingerprintSize - 1)] : 0;
      // Squares of the bits under a key for each place, so that neither swaps nor flipped signs
      // cancel. A widening product is one that every vector unit has.
      constexpr uint32_t kOdd = 0x9e3779b9;  // 2^32 over the golden ratio
      const int64_t end = size * (i + 1) / kFingerprintSize;
      uint64_t sum = 0;
      uint32_t key = kOdd * (lane + 1);
      for (int64_t at = size * i / kFingerprintSize + lane; at < end; at += lanes) {
        const uint32_t keyed = bits[at] ^ key;
        sum += uint64_t{keyed} * keyed;
        key += kOdd * lanes;
      }
      return static_cast<uint32_t>(sum ^ sum >> 32);
    };
    const void* data = tensors[t].data;
    return tensors[t].dtype == PF_FLOAT32 ? of(static_cast<const uint32_t*>(data))
                                          : of(static_cast<const uint16_t*>(data));
  }
};

}  // namespace pf
