#include "core/model/model.h"

#include <algorithm>

#include "core/model/weight_reader.h"

namespace pf {
namespace {

constexpr int kFormatVersion = 1;

// A GPU warp keeps a head in registers.
constexpr int kMaxHeadSize = 512;

int read_cache_dtype(Record& record) {
  if (!record.has("cache_precision")) return PF_FLOAT32;
  constexpr int kDtypes[] = {PF_FLOAT32, PF_FLOAT16, PF_BFLOAT16};
  return kDtypes[record.choice<int>("cache_precision", {"float32", "float16", "bfloat16"})];
}

Attention read_attention(Record& record, WeightReader& weights, const Stack& stack) {
  Attention a{};
  a.cross = record.kind() == "cross_attention";
  a.heads = record.size("heads");
  a.cache_heads = record.integer("cache_heads", 1, a.heads, a.heads);
  require(a.heads % a.cache_heads == 0, "cache_heads ", a.cache_heads, " must divide heads ",
          a.heads);
  a.head_size = record.integer("head_size", 1, kMaxHeadSize);
  checked_size("heads x head_size", {a.heads, a.head_size});
  a.cache_dtype = stack.cache_dtype;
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
  if (!a.rotary) return a;
  a.rotary_scale = record.real("rotary_scale", 1);
  if (record.has("rotary_sections")) {
    const std::vector<int32_t> sizes = record.integers("rotary_sections", 0, kMaxHeadSize);
    require(sizes.size() == 3 && sizes[0] + sizes[1] + sizes[2] == a.head_size / 2,
            "rotary_sections must be 3 sizes that add up to ", a.head_size / 2);
    a.height_from = sizes[0];
    a.width_from = sizes[0] + sizes[1];
  }
  return a;
}

FeedForward read_feed_forward(Record& record, WeightReader& weights, int width) {
  const int inner = record.size("inner");
  FeedForward f{.activation = weights.activation(),
                .up = weights.projection("up", width, inner),
                .down = weights.projection("down", inner, width)};
  if (record.has("gate")) f.gate = weights.projection("gate", width, inner);
  return f;
}

Experts read_experts(Record& record, WeightReader& weights, int width) {
  const int count = record.size("count"), inner = record.size("inner");
  return {.count = count,
          .chosen = record.integer("chosen", 1, count),
          .capacity = record.integer("capacity", 1, kMaxSize, 0),
          .activation = weights.activation(),
          .router = weights.projection("router", width, count),
          .up = weights.first_expert("up", width, inner, count),
          .down = weights.first_expert("down", inner, width, count)};
}

std::optional<Adapter> read_adapter(Record& record, WeightReader& weights, int width) {
  if (!record.has("adapter")) return {};
  const int inner = record.size("adapter.inner");
  return Adapter{.post = record.choice<bool>("adapter", {"pre", "post"}),
                 .norm = weights.optional_norm("adapter.norm", width),
                 .feed_forward = {.activation = Activation::kSilu,
                                  .up = weights.projection("adapter.up", width, inner),
                                  .down = weights.projection("adapter.down", inner, width)}};
}

Head read_head(Record& record, WeightReader& weights, const Stack& stack) {
  Head head{};
  head.vocabulary = record.integer("vocabulary", stack.split.world(), kMaxSize);
  int width = stack.width;
  if (record.has("transform")) {
    width = record.size("inner");
    head.transform = {.projection = weights.projection("transform", stack.width, width),
                      .activation = weights.activation(),
                      .norm = weights.optional_norm("norm", width)};
  }
  const int own = stack.split.tokens(head.vocabulary, stack.split.rank);
  head.projection = weights.projection("weight", width, own);
  head.scale = record.real("scale", 1);
  head.cap = weights.soft_cap();
  return head;
}

void read_part(Record& record, WeightReader& weights, Stack& stack) {
  const auto add_sublayer = [&](auto body) {
    stack.sublayers.push_back({.norm_before = weights.optional_norm("norm_before", stack.width),
                               .norm_output = weights.optional_norm("norm_output", stack.width),
                               .norm_after = weights.optional_norm("norm_after", stack.width),
                               .adapter = read_adapter(record, weights, stack.width),
                               .body = std::move(body)});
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
    stack.head = read_head(record, weights, stack);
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

bool Stack::has_rotary_sections() const {
  const std::vector<const Attention*> all = attentions();
  return std::any_of(all.begin(), all.end(), [](auto* a) { return a->height_from != INT32_MAX; });
}

const char* Stack::cache_advice() const {
  if (cache_dtype != PF_FLOAT16) return "";
  return "; or a key or value is beyond 65504, and cache_precision must be bfloat16 or float32";
}

int Stack::tokens_per_pass(const Backend& backend) const {
  // All ranks must choose the same size, so it cannot depend on the weights that each one holds.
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
  return read_model(parse_records(call.model), {"weight", call.weights, call.weight_count},
                    backend);
}

std::vector<Stack> read_model(std::vector<Record> records, TensorList tensors, Backend& backend) {
  require(!records.empty() && records[0].kind() == "model",
          "a description must start with a 'model' record");
  const int version = records[0].size("version");
  require(version == kFormatVersion, "the model has format version ", version,
          ", but this paddle_fast reads version ", kFormatVersion, "; upgrade paddle-fast");
  const bool byte_inputs = records[0].flag("byte_inputs");
  const int cache_dtype = read_cache_dtype(records[0]);
  records[0].require_all_read();

  std::vector<Stack> stacks;
  for (auto record = records.begin() + 1; record != records.end(); ++record) {
    WeightReader weights(*record, tensors, backend, byte_inputs);
    if (record->kind() == "stack") {
      Stack& stack = stacks.emplace_back();
      stack.width = record->size("width");
      stack.memory_width = record->integer("memory_width", 1, kMaxSize, stack.width);
      stack.split = read_split(*record);
      stack.cache_dtype = cache_dtype;
      stack.bidirectional_prompts = record->flag("bidirectional_prompts");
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

}  // namespace pf
