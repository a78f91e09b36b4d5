// The kernel contracts: each struct holds one kernel's arguments and says what every back end
// computes from them. Pointers are back-end memory, strides count elements, and all sums are
// float32. Outputs overlap no input unless a contract says so. A row is a row of a matrix; the
// stack gives each token one. CUDA includes the contracts, so they must stay C++17.
#pragma once

#include <math.h>

#include "core/kernels/matrix.h"

namespace pf {

// A view of a float matrix whose rows start `stride` elements apart.
struct Rows {
  float* data = nullptr;
  int64_t stride = 0;

  PF_SHARED float* operator[](int64_t row) const { return data + row * stride; }
  PF_SHARED Rows from_row(int64_t row) const { return {data + row * stride, stride}; }
  PF_SHARED Rows from_column(int64_t column) const { return {data + column, stride}; }
};

// Added to a stride that a kernel walks down. Widths are often powers of two, and rows that far
// apart all fall into the same sets of the processor's cache.
constexpr int kStridePadding = 64;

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
  Norm norm{};
  bool add = false;
};

// Rotary positions, in place. A row holds query heads followed by key heads. Each head is
// normalised, then its elements j and j + head_size / 2 are rotated by the angle
// position_of(r, j) * frequencies[j] and multiplied by `scale`.
struct Rotate {
  Rows x;
  int rows, query_heads, key_heads, head_size;
  Norm query_norm, key_norm;
  const float* frequencies;  // [head_size / 2], or null for the norms alone
  float scale;
  const int32_t* position;
  // The frequencies from each of these on turn by a row's height, and then by its width.
  int height_from = INT32_MAX, width_from = INT32_MAX;
  const int32_t *height_offset = nullptr, *width_offset = nullptr;  // [rows], from `position`

  PF_SHARED int position_of(int row, int j) const {
    const int32_t* offset = j >= width_from ? width_offset : height_offset;
    return position[row] + (j >= height_from ? offset[row] : 0);
  }
};

// y[r] = scale * column tokens[r] of table + positions[position[r]] + types[type[r]].
struct Embed {
  Rows y;
  int rows;
  const int32_t* tokens;
  const int32_t* position;
  Matrix table;  // [width, vocabulary], so that a tied head is the same tensor
  float scale;
  int zero_id;                   // This token looks up as zeros; -1 for none.
  const float* positions;        // [n, width], or null
  const float* types = nullptr;  // [n, width], or null
  const int32_t* type = nullptr;
  // If given, its row t replaces the scaled column of the table for the token first_vector + t.
  const float* vectors = nullptr;
  // Or each row has those of its own sequence.
  const float* const* sequence_vectors = nullptr;
  const int32_t* sequence = nullptr;
  int first_vector = 0;
  int first_id = 0;  // The id of the table's column 0. Ids outside the table look up as zeros.

  // Returns a negative number for a token that looks up as zeros.
  PF_SHARED int column_of(int token) const {
    return token == zero_id || token - first_id >= table.out ? -1 : token - first_id;
  }
  // Returns null for a token that is looked up.
  PF_SHARED const float* vector_of(int row) const {
    if (tokens[row] < first_vector) return nullptr;
    const float* own = sequence_vectors ? sequence_vectors[sequence[row]] : vectors;
    return own ? own + int64_t{tokens[row] - first_vector} * table.in : nullptr;
  }
};

enum class Activation { kNone, kRelu, kGelu, kGeluTanh, kSilu };
enum class Combine { kStore, kAdd, kMultiply };

PF_SHARED float combined(Combine combine, float old, float value) {
  return combine == Combine::kStore ? value : combine == Combine::kAdd ? old + value : old * value;
}

PF_SHARED float soft_capped(float x, float cap) { return cap > 0 ? cap * tanhf(x / cap) : x; }

// y (=, += or *=) activation(scale * norm(x) @ weight + bias).
// On the CPU each element is summed in the order of `in`, whatever the rows and threads.
// On a GPU, many rows times 16-bit weights round norm(x) to that type, scaled to stay in range;
// with 8-bit weights, both sides are rounded to float16.
struct Linear {
  Rows x, y;
  int rows = 0;
  Norm norm{};
  Matrix weight;
  const float* bias = nullptr;  // [out], or null
  float scale = 1;
  Activation activation = Activation::kNone;
  Combine combine = Combine::kStore;
  float cap = 0;                    // Above 0, the activation is followed by cap * tanh(. / cap).
  bool y_has_whole_panels = false;  // If so, y's padding up to a whole panel may be overwritten.
  // If given, with kStore: y is then multiplied by norm(x) @ gate + gate_bias.
  Matrix gate{};
  const float* gate_bias = nullptr;

  // The two products of a gated Linear.
  Linear ungated() const {
    Linear first = *this;
    first.gate = {};
    return first;
  }
  Linear gating() const {
    Linear second{x, y, rows, norm, gate, gate_bias};
    second.combine = Combine::kMultiply;
    return second;
  }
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

// One row's sampling settings and its random number.
struct Draw {
  float temperature, top_p, min_p;
  int32_t top_k;
  float uniform;  // in [0, 1)
};

// Draws one token per row from softmax(logits / temperature), kept to the top_k likeliest (0: all;
// ties stay), then to the fewest that hold top_p of their mass, and then to those with at least
// min_p of the likeliest one's probability. The token is the one at which the kept mass, in id
// order, passes `uniform` of its total. values - log_sum_exp is its log-probability before the
// cuts and, if `untempered`, before the temperature too. Overwrites the logits.
struct Sample {
  Rows logits;
  int rows, vocabulary;
  const Draw* draws;   // [rows]
  int32_t* ids;        // [rows]
  float* values;       // [rows]
  float* log_sum_exp;  // [rows]
  bool untempered = false;
};

// Copies `count` elements from one float dtype to another, rounding to nearest even.
struct Convert {
  const void* from;
  void* to;
  int from_dtype, to_dtype;
  int64_t count;
};

// Copies runs of 32-bit words. No two overlap.
struct CopyAll {
  struct Copy {
    int32_t* to;
    const int32_t* from;
    int words;
  };

  const Copy* copies;
  int count;
};

// A sample is taken before every step of a swapped stack, and each run of it is a cache miss.
constexpr int kFingerprintSize = 64, kFingerprintRun = 8;

// out[t] = the bits of 8 evenly spaced runs of 8 elements of float tensor t, or of all its elements
// if it has fewer. If `whole`, out[t][i] = a checksum of the i-th of its 64 equal parts.
struct Fingerprint {
  const pf_tensor* tensors;
  int count;
  bool whole;
  uint32_t* out;

  // out[t][i] is the sum of this over `lanes` cooperating threads.
  PF_SHARED uint32_t partial_sum(int t, int i, int lane, int lanes) const {
    int64_t size = 1;
    for (int axis = 0; axis < tensors[t].rank; ++axis) size *= tensors[t].shape[axis];
    const auto of = [&](const auto* bits) -> uint32_t {
      if (!whole) {
        constexpr int kGaps = kFingerprintSize / kFingerprintRun - 1;
        const int64_t spare = size > kFingerprintSize ? size - kFingerprintSize : 0;
        return i < size && lane == 0 ? bits[i + spare * (i / kFingerprintRun) / kGaps] : 0;
      }
      // Each element is XORed with a key that depends on its index and then squared, so neither
      // swaps nor flipped signs cancel. Every vector unit has this widening product.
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
