#include "core/model/weight_reader.h"

namespace pf {

std::string WeightReader::name(const std::string& key) const {
  return std::string(record_.kind()) + " weight '" + key + "'";
}

Matrix WeightReader::matrix(const std::string& key, int in, int out) {
  const Tensor& tensor = record_.tensor(key, tensors_);
  const std::string label = name(key), field = key + ".format";
  const Format& format = record_.has(field) ? record_.row_of(field, kFormats)
                                            : implied_format(label, tensor, byte_inputs_);
  return view_matrix(label, tensor, format, in, out);
}

const float* WeightReader::optional_vector(const std::string& key, int size) {
  const Tensor* tensor = record_.optional_tensor(key, tensors_);
  if (!tensor) return nullptr;
  require_shape(name(key), *tensor, {size});
  return backend_.as_float32(name(key), *tensor);
}

Projection WeightReader::projection(const std::string& key, int in, int out) {
  return {matrix(key, in, out), optional_vector(key + ".bias", out)};
}

Projection WeightReader::first_expert(const std::string& key, int in, int out, int count) {
  const Matrix all = matrix(key, in, checked_size(name(key), {count, round_up(out, kPanel)}));
  require(all.packed, name(key), " must be packed");
  return {all.columns(0, out), optional_vector(key + ".bias", count * out)};
}

Norm WeightReader::optional_norm(const std::string& key, int width) {
  if (!record_.has(key)) return {};
  const Norm norm{.kind = record_.choice<NormKind>(key, {"none", "layer", "rms"}),
                  .epsilon = record_.real(key + ".epsilon"),
                  .gain = optional_vector(key + ".gain", width),
                  .bias = optional_vector(key + ".bias", width)};
  require(norm.epsilon >= 0, key, ".epsilon is ", norm.epsilon, "; it must not be negative");
  return norm;
}

DistanceBias WeightReader::optional_distance_bias(int heads) {
  const Tensor* table = record_.optional_tensor("distance_bias", tensors_);
  if (!table) return {};
  const std::string label = name("distance_bias");
  require_shape(label, *table, {heads, kAny});
  require(table->shape[1] % 2 == 1, label, " is ", *table, "; its width must be odd");
  return {backend_.as_float32(label, *table), checked_size(label, {table->shape[1] / 2})};
}

Embedding WeightReader::embedding(int width, const Split& split) {
  Embedding e{};
  e.vocabulary = record_.integer("vocabulary", split.world(), kMaxSize);
  e.table = matrix("table", width, split.tokens(e.vocabulary, split.rank));
  e.scale = record_.real("scale", 1);
  e.zero_id = record_.integer("zero_id", 0, e.vocabulary - 1, -1);
  const auto read_rows = [&](const char* key, const float*& rows, int& count) {
    const Tensor* table = record_.optional_tensor(key, tensors_);
    if (!table) return;
    require_shape(name(key), *table, {kAny, width});
    require(table->shape[0] > 0, name(key), " has no rows");
    rows = backend_.as_float32(name(key), *table);
    count = checked_size(name(key), {table->shape[0]});
  };
  read_rows("positions", e.positions, e.max_positions);
  read_rows("types", e.types, e.type_count);
  e.norm = optional_norm("norm", width);
  return e;
}

Activation WeightReader::activation() {
  return record_.choice<Activation>("activation", {"none", "relu", "gelu", "gelu_tanh", "silu"});
}

float WeightReader::soft_cap() {
  const float cap = record_.real("soft_cap", 0);
  require(cap > 0 || !record_.has("soft_cap"), "soft_cap is ", cap, "; it must be above 0");
  return cap;
}

const float* WeightReader::optional_rotary(int head_size) {
  require(head_size % 2 == 0 || !record_.has("rotary"), "head_size is ", head_size,
          "; rotary positions need an even one");
  return optional_vector("rotary", head_size / 2);
}

}  // namespace pf
