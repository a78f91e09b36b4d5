#include "core/model/model.h"

#include <algorithm>

namespace pf {
namespace {

constexpr int kFormatVersion = 1;

// A GPU warp keeps a head in registers.
constexpr int kMaxHeadSize = 512;

Attention read_attention(Record& record, WeightReader& weights, const Stack& stack) {
  Attention a{};
  a.cross = record.kind() == "cross_attention";
  a.heads = record.size("heads");
  a.cache_heads = record.integer("cache_heads", 1, a.heads, a.heads);
  require(a.heads % a.cache_heads == 0, "cache_heads ", a.cache_heads, " must divide heads ",
          a.heads);
  a.head_size = record.integer("head_size", 1, kMaxHeadSize);
  checked_size("heads x head_size", {a.heads, a.head_size});
  a.scale = record.real("scale");
  if (!a.cross && record.has("qkv")) {
    a.inputs = {weights.projection("qkv", stack.width, a.query_width() + 2 * a.cache_width())};
  } else {
    const int source_width = a.cross ? stack.memory_width : stack.width;
    a.inputs = {weights.projection("q", stack.width, a.query_width()),
                weights.projection("k", source_width, a.cache_width()),
                weights.projection("v", source_width, a.cache_width())};
  }
  a.out = weights.projection("out", a.query_width(), stack.width);
  a.cap = weights.soft_cap();
  if (a.cross) return a;
  a.bias = weights.optional_distance_bias(a.heads);
  a.window = record.integer("window", 1, kMaxSize, 0);
  a.query_norm = weights.optional_norm("query_norm", a.head_size);
  a.key_norm = weights.optional_norm("key_norm", a.head_size);
  a.rotary = weights.optional_rotary(a.head_size);
  if (a.rotary) a.rotary_scale = record.real("rotary_scale", 1);
  return a;
}

FeedForward read_feed_forward(Record& record, WeightReader& weights, int width) {
  const int inner = record.size("inner");
  FeedForward f{weights.activation(), weights.projection("up", width, inner),
                weights.projection("down", inner, width), std::nullopt};
  if (record.has("gate")) f.gate = weights.projection("gate", width, inner);
  return f;
}

Experts read_experts(Record& record, WeightReader& weights, int width) {
  const int count = record.size("count"), inner = record.size("inner");
  return {count,
          record.integer("chosen", 1, count),
          record.integer("capacity", 1, kMaxSize, 0),
          weights.activation(),
          weights.projection("router", width, count),
          weights.first_expert("up", width, inner, count),
          weights.first_expert("down", inner, width, count)};
}

std::optional<Adapter> read_adapter(Record& record, WeightReader& weights, int width) {
  if (!record.has("adapter")) return {};
  const int inner = record.size("adapter.inner");
  return Adapter{record.choice<bool>("adapter", {"pre", "post"}),
                 weights.optional_norm("adapter.norm", width),
                 {Activation::kSilu, weights.projection("adapter.up", width, inner),
                  weights.projection("adapter.down", inner, width), std::nullopt}};
}

void read_part(Record& record, WeightReader& weights, Stack& stack) {
  const auto add_sublayer = [&](auto body) {
    stack.sublayers.push_back({weights.optional_norm("norm_before", stack.width),
                               weights.optional_norm("norm_output", stack.width),
                               weights.optional_norm("norm_after", stack.width),
                               read_adapter(record, weights, stack.width), std::move(body)});
  };
  const std::string_view kind = record.kind();
  if (kind == "self_attention" || kind == "cross_attention") {
    add_sublayer(read_attention(record, weights, stack));
  } else if (kind == "feed_forward") {
    add_sublayer(read_feed_forward(record, weights, stack.width));
  } else if (kind == "experts") {
    add_sublayer(read_experts(record, weights, stack.width));
  } else if (kind == "embedding" && !stack.embedding) {
    stack.embedding = weights.embedding(stack.width, stack.split);
  } else if (kind == "head" && !stack.head) {
    const int vocabulary = record.integer("vocabulary", stack.split.world(), kMaxSize);
    const int own = stack.split.tokens(vocabulary, stack.split.rank);
    stack.head = {vocabulary, weights.projection("weight", stack.width, own),
                  record.real("scale", 1), weights.soft_cap()};
  } else {
    fail(PF_INVALID, "the description has an unknown or repeated record '", kind, "'");
  }
}

}  // namespace

std::vector<const Attention*> Stack::attentions() const {
  std::vector<const Attention*> found;
  for (const Sublayer& sublayer : sublayers) {
    if (const auto* attention = std::get_if<Attention>(&sublayer.body)) found.push_back(attention);
  }
  return found;
}

bool Stack::reads_memory() const {
  const std::vector<const Attention*> all = attentions();
  return std::any_of(all.begin(), all.end(), [](const Attention* a) { return a->cross; });
}

int Stack::tokens_per_pass(const Backend& backend) const {
  // Ranks hold different weights, and must still cut their passes alike.
  if (split.world() > 1) return checked_size("a pass", {8, split.stages, split.micro_batch});
  int64_t columns = 0;
  for (const Sublayer& sublayer : sublayers) {
    if (const auto* a = std::get_if<Attention>(&sublayer.body)) {
      columns += 2 * (a->query_width() + a->cache_width());
    } else if (const auto* e = std::get_if<Experts>(&sublayer.body)) {
      columns += int64_t{2} * e->chosen * e->up.weight.out;
    } else {
      const FeedForward& f = std::get<FeedForward>(sublayer.body);
      columns += (f.gate ? 3 : 2) * f.up.weight.out;
    }
  }
  return backend.tokens_per_pass(product({columns, width}));
}

std::vector<Stack> read_model(const pf_call& call, Backend& backend) {
  TensorList tensors("weight", call.weights, call.weight_count);
  std::vector<Record> records = parse_records(call.model);
  require(records[0].kind() == "model", "a description must start with a 'model' record");
  const int version = records[0].size("version");
  require(version == kFormatVersion, "the model has format version ", version,
          ", but this paddle_fast reads version ", kFormatVersion, "; upgrade paddle-fast");
  const bool byte_inputs = records[0].flag("byte_inputs");
  records[0].require_all_read();

  std::vector<Stack> stacks;
  for (auto record = records.begin() + 1; record != records.end(); ++record) {
    WeightReader weights(*record, tensors, backend, byte_inputs);
    if (record->kind() == "stack") {
      Stack& stack = stacks.emplace_back();
      stack.width = record->size("width");
      stack.memory_width = record->integer("memory_width", 1, kMaxSize, stack.width);
      stack.split = read_split(*record);
      stack.final_norm = weights.optional_norm("final_norm", stack.width);
    } else {
      require(!stacks.empty(), "'", record->kind(), "' comes before any stack");
      read_part(*record, weights, stacks.back());
    }
    record->require_all_read();
  }
  require(stacks.size() == 1 || stacks.size() == 2, "the description has ", stacks.size(),
          " stacks; it must have one or two");
  tensors.require_all_used();
  return stacks;
}

std::string WeightReader::name(const std::string& key) const {
  return std::string(record_.kind()) + " weight '" + key + "'";
}

Matrix WeightReader::matrix(const std::string& key, int in, int out) {
  Matrix matrix = view_matrix(name(key), record_.tensor(key, tensors_), in, out);
  matrix.byte_inputs = byte_inputs_;
  return matrix;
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
  const Norm norm{record_.choice<NormKind>(key, {"none", "layer", "rms"}),
                  record_.real(key + ".epsilon"), optional_vector(key + ".gain", width),
                  optional_vector(key + ".bias", width)};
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
  if (const Tensor* positions = record_.optional_tensor("positions", tensors_)) {
    require_shape(name("positions"), *positions, {kAny, width});
    require(positions->shape[0] > 0, name("positions"), " has no rows");
    e.positions = backend_.as_float32(name("positions"), *positions);
    e.max_positions = checked_size(name("positions"), {positions->shape[0]});
  }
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
