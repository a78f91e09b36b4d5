// A model is data: stacks of residual sublayers, bound to the weights of one call.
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
  float scale;
  // Queries, keys and values, whose outputs lie side by side. Self-attention may join them in one.
  std::vector<Projection> inputs;
  Projection out;
  DistanceBias bias;
  int window;
  float cap;
  Norm query_norm, key_norm;
  const float* rotary;
  float rotary_scale;

  int query_width() const { return heads * head_size; }
  int cache_width() const { return cache_heads * head_size; }
};

// down(activation(up(x)) * gate(x))
struct FeedForward {
  Activation activation;
  Projection up, down;
  std::optional<Projection> gate;
};

// The `chosen` likeliest of `count` plain feed-forwards, each times its probability.
struct Experts {
  int count, chosen;
  int capacity;  // Above 0, an expert takes only so many tokens of a queue: see
                 // Pass::queue_position.
  Activation activation;
  Projection router;
  Projection up, down;  // Of expert 0; the others follow, as Routed says.
};

// y + g(norm(y)) or, if `post`, y + norm(g(y)).
struct Adapter {
  bool post;
  Norm norm;
  FeedForward g;
};

// x = after(x + output(adapter(body(before(x)))))
struct Sublayer {
  Norm before, output, after;
  std::optional<Adapter> adapter;
  std::variant<Attention, FeedForward, Experts> body;

  // Whether the body's last product can add straight into x.
  bool adds_directly() const { return !adapter && output.kind == NormKind::kNone; }
};

struct Embedding {
  int vocabulary;
  Matrix table;  // This rank's share of it.
  float scale;
  int zero_id;
  const float* positions = nullptr;
  int max_positions = kMaxSize;
  Norm norm;
};

struct Head {
  int vocabulary;
  Projection projection;  // Likewise.
  float scale, cap;
};

struct Stack {
  int width, memory_width;
  Split split;
  std::optional<Embedding> embedding;
  std::vector<Sublayer> sublayers;
  Norm final_norm;
  std::optional<Head> head;

  // In order; a pass brings one cache for each.
  std::vector<const Attention*> attentions() const;
  bool reads_memory() const;
  int tokens_per_pass(const Backend& backend) const;
  int vocabulary() const { return head->vocabulary; }
};

// One stack, or an encoder and then a decoder. Every size is checked against the weights.
std::vector<Stack> read_model(const pf_call& call, Backend& backend);

// Reads the fields of a record that name tensors.
class WeightReader {
 public:
  WeightReader(Record& record, TensorList& tensors, Backend& backend, bool byte_inputs)
      : record_(record), tensors_(tensors), backend_(backend), byte_inputs_(byte_inputs) {}

  Matrix matrix(const std::string& key, int in, int out);
  const float* optional_vector(const std::string& key, int size);
  Projection projection(const std::string& key, int in, int out);
  Projection first_expert(const std::string& key, int in, int out, int count);
  Norm optional_norm(const std::string& key, int width);
  DistanceBias optional_distance_bias(int heads);
  Embedding embedding(int width, const Split& split = {});
  Activation activation();
  float soft_cap();
  const float* optional_rotary(int head_size);

 private:
  std::string name(const std::string& key) const;

  Record& record_;
  TensorList& tensors_;
  Backend& backend_;
  const bool byte_inputs_;
};

}  // namespace pf
