// A model is data: stacks of residual sublayers, bound to the weights of one call.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "core/backend.h"
#include "core/record.h"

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

  int query_width() const { return heads * head_size; }
  int cache_width() const { return cache_heads * head_size; }
};

// down(activation(up(x)) * gate(x))
struct FeedForward {
  Activation activation;
  Projection up, down;
  std::optional<Projection> gate;
};

// x = after(x + body(before(x)))
struct Sublayer {
  Norm before, after;
  std::variant<Attention, FeedForward> body;
};

struct Embedding {
  Matrix table;
  float scale;
  int zero_id;
  const float* positions = nullptr;
  int max_positions = kMaxSize;
  Norm norm;
};

struct Head {
  Projection projection;
  float scale;
};

struct Stack {
  int width, memory_width;
  std::optional<Embedding> embedding;
  std::vector<Sublayer> sublayers;
  Norm final_norm;
  std::optional<Head> head;

  // In order; a pass brings one cache for each.
  std::vector<const Attention*> attentions() const;
};

// One stack, or an encoder and then a decoder. Every size is checked against the weights.
std::vector<Stack> read_model(const pf_call& call, Backend& backend);

// Reads the fields of a record that name tensors.
class WeightReader {
 public:
  WeightReader(Record& record, TensorList& tensors, Backend& backend)
      : record_(record), tensors_(tensors), backend_(backend) {}

  Matrix matrix(const std::string& key, int in, int out);
  const float* optional_vector(const std::string& key, int size);
  Projection projection(const std::string& key, int in, int out);
  Norm optional_norm(const std::string& key, int width);
  DistanceBias optional_distance_bias(int heads);
  Embedding embedding(int width);
  Activation activation();

 private:
  std::string name(const std::string& key) const;

  Record& record_;
  TensorList& tensors_;
  Backend& backend_;
};

}  // namespace pf
