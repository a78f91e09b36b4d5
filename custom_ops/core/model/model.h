// A parsed description: stacks of residual sublayers, bound to the weights of a call or a session.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "core/model/ranks.h"

namespace pf {

struct Projection {
  Matrix weight;
  const float* bias = nullptr;
};

struct Attention {
  bool cross;
  int heads, cache_heads, head_size;
  int cache_dtype;  // Of the caches that the engine lays out. A caller's have their own.
  float scale;
  // The query, key and value projections. Self-attention may instead have one that joins all three.
  std::vector<Projection> inputs;
  Projection out;
  DistanceBias bias;
  int window;
  float cap;
  Norm query_norm, key_norm;
  const float* rotary;
  float rotary_scale;
  int height_from = INT32_MAX, width_from = INT32_MAX;  // See Rotate.

  int query_width() const { return heads * head_size; }
  int cache_width() const { return cache_heads * head_size; }

  KeyValues view(void* keys, void* values, int dtype, CacheStrides strides) const {
    return {.keys = {.data = keys, .strides = strides, .chunk = head_size},
            .values = {.data = values, .strides = strides, .chunk = head_size},
            .dtype = dtype,
            .heads = cache_heads,
            .head_size = head_size};
  }
};

// down(activation(up(x)) * gate(x))
struct FeedForward {
  Activation activation;
  Projection up, down;
  std::optional<Projection> gate{};
};

// The sum of the `chosen` likeliest of `count` ungated feed-forwards, each times its probability.
struct Experts {
  int count, chosen;
  int capacity;  // Above 0, the most tokens that an expert admits: see LimitCapacity.
  Activation activation;
  Projection router;
  Projection up, down;  // Expert 0's weights. The others follow, as ExpertLinear describes.
};

// y + feed_forward(norm(y)) or, if `post`, y + norm(feed_forward(y)).
struct Adapter {
  bool post;
  Norm norm;
  FeedForward feed_forward;
};

// x = norm_after(x + norm_output(adapter(body(norm_before(x)))))
struct Sublayer {
  Norm norm_before, norm_output, norm_after;
  std::optional<Adapter> adapter;
  std::variant<Attention, FeedForward, Experts> body;

  // Whether the body's last product can add straight into x.
  bool adds_directly() const { return !adapter && norm_output.kind == NormKind::kNone; }
};

struct Embedding {
  int vocabulary;
  Matrix table;  // Only this rank's part of the vocabulary.
  float scale;
  int zero_id;
  const float* positions = nullptr;
  int max_positions = kMaxSize;
  const float* types = nullptr;
  int type_count = 0;
  Norm norm;
};

// norm(activation(projection(x))), between the final norm and the head.
struct Transform {
  Projection projection;
  Activation activation;
  Norm norm;
};

struct Head {
  int vocabulary;
  std::optional<Transform> transform;
  Projection projection;  // Only this rank's part of the vocabulary.
  float scale, cap;
};

struct Stack {
  int width, memory_width;  // "Memory" is the encoder output that cross-attention reads.
  Split split;
  int cache_dtype;
  bool bidirectional_prompts;  // A prompt's tokens see each other, unless the request says not.
  std::optional<Embedding> embedding;
  std::vector<Sublayer> sublayers;
  Norm final_norm;
  std::optional<Head> head;

  // Lists the attentions in order. A Pass has one cache for each.
  std::vector<const Attention*> attentions() const;
  bool reads_memory() const;
  bool has_rotary_sections() const;
  // Ends the message about logits that are not finite, if the caches' range may be the cause.
  const char* cache_advice() const;
  int tokens_per_pass(const Backend& backend) const;
  int vocabulary() const { return head->vocabulary; }
};

// Returns one stack, or an encoder and then a decoder. Every size is checked against the weights.
std::vector<Stack> read_model(const pf_call& call, Backend& backend);
std::vector<Stack> read_model(std::vector<Record> records, TensorList tensors, Backend& backend);

}  // namespace pf
