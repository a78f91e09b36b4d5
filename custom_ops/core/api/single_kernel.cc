// pf_kernel: runs one kernel on the caller's tensors, so one suite can test every back end.
// Shapes are checked, but the values in index tensors are the caller's to keep in range.
#include "core/cache/views.h"
#include "core/model/weight_reader.h"
#include "core/runtime/job.h"

namespace pf {
namespace {

class SingleKernel {
 public:
  explicit SingleKernel(const Job& job)
      : job_(job), request_(job.request()), weights_(request_, job.inputs, job.backend) {}

  void run() {
    const std::string_view kernel = request_.kind();
    rows_ = request_.size("rows");
    if (kernel == "embed") return launch(&Backend::embed, embed());
    if (kernel == "normalize") return launch(&Backend::normalize, normalize());
    if (kernel == "rotate") return launch(&Backend::rotate, rotate());
    if (kernel == "experts") return run_experts();
    if (kernel == "linear") return launch(&Backend::linear, linear());
    if (kernel == "append") return launch(&Backend::append, append());
    if (kernel == "attend") return launch(&Backend::attend, attend());
    if (kernel == "top_k") return launch(&Backend::top_k, top_k());
    if (kernel == "linear_top_k") return run_linear_top_k();
    if (kernel == "sample") return launch(&Backend::sample, sample());
    if (kernel == "convert") return launch(&Backend::convert, convert());
    fail(PF_INVALID, "there is no kernel '", kernel, "'");
  }

 private:
  template <class Arguments>
  void launch(void (Backend::*kernel)(const Arguments&), const Arguments& arguments) {
    job_.require_all_read();
    (job_.backend.*kernel)(arguments);
  }

  const Tensor& tensor(const char* key, int dtype, Shape shape) {
    const Tensor& found = request_.tensor(key, job_.inputs);
    require(found.dtype == dtype, key, " is ", found, ", which is the wrong dtype");
    require_shape(key, found, shape);
    return found;
  }

  int32_t* integers(const char* key, Shape shape) {
    return static_cast<int32_t*>(tensor(key, PF_INT32, shape).data);
  }

  float* floats(const char* key, Shape shape) {
    return static_cast<float*>(tensor(key, PF_FLOAT32, shape).data);
  }

  // The tensor may be wider than `width`, which is how a test gives a larger stride.
  Rows rows(const char* key, int width) {
    const Tensor& found = tensor(key, PF_FLOAT32, {rows_, kAny});
    require(found.shape[1] >= width, key, " is ", found, "; it needs ", width, " columns");
    return {static_cast<float*>(found.data), found.shape[1]};
  }

  KeyValues cache() {
    return view_cache(request_, job_.inputs, request_.size("sequences"),
                      request_.size("cache_heads"), request_.size("head_size"))
        .cache;
  }

  Embed embed() {
    const int width = request_.size("width");
    const Embedding e = weights_.embedding(width);
    return {.y = rows("y", width),
            .rows = rows_,
            .tokens = integers("tokens", {rows_}),
            .position = integers("position", {rows_}),
            .table = e.table,
            .scale = e.scale,
            .zero_id = e.zero_id,
            .positions = e.positions};
  }

  Normalize normalize() {
    const int width = request_.size("width");
    return {.x = rows("x", width),
            .y = rows("y", width),
            .rows = rows_,
            .width = width,
            .norm = weights_.optional_norm("norm", width),
            .add = request_.flag("add")};
  }

  Rotate rotate() {
    const int heads = request_.size("heads"), key_heads = request_.size("cache_heads");
    const int size = request_.size("head_size");
    return {.x = rows("x", checked_size("the width", {heads + key_heads, size})),
            .rows = rows_,
            .query_heads = heads,
            .key_heads = key_heads,
            .head_size = size,
            .query_norm = weights_.optional_norm("query_norm", size),
            .key_norm = weights_.optional_norm("key_norm", size),
            .frequencies = weights_.optional_rotary(size),
            .scale = request_.real("rotary_scale", 1),
            .position = integers("position", {rows_})};
  }

  // Runs sort_by_expert, expert_linear and mix_experts, which only make sense together.
  void run_experts() {
    Backend& backend = job_.backend;
    const int experts = request_.size("experts"), chosen = request_.size("chosen");
    const int choices = checked_size("rows x chosen", {rows_, chosen});
    const Routing routing{.rows = rows_,
                          .experts = experts,
                          .chosen = chosen,
                          .expert = integers("expert", {rows_, chosen}),
                          .logit = floats("logit", {rows_, chosen}),
                          .offsets = backend.temporary<int32_t>(experts + 1),
                          .sorted_row = backend.temporary<int32_t>(choices),
                          .source_row = backend.temporary<int32_t>(choices)};
    Linear sorted = linear(experts);
    const int out = sorted.weight.out;
    const Rows results{backend.temporary<float>(product({choices, out})), out};
    const MixExperts mix{.results = results,
                         .y = sorted.y,
                         .width = out,
                         .routing = routing,
                         .log_sum_exp = floats("log_sum_exp", {rows_}),
                         .combine = sorted.combine};
    sorted.y = results;
    sorted.rows = choices;
    sorted.combine = Combine::kStore;
    launch(&Backend::sort_by_expert, routing);
    backend.expert_linear({.linear = sorted, .routing = routing, .gathers = true});
    backend.mix_experts(mix);
  }

  Linear linear(int experts = 0) {
    const int in = request_.size("inputs"), out = request_.size("outputs");
    const Projection p = experts > 0 ? weights_.first_expert("weight", in, out, experts)
                                     : weights_.projection("weight", in, out);
    const bool gated = experts == 0 && request_.has("gate");
    const Projection gate = gated ? weights_.projection("gate", in, out) : Projection{};
    return {.x = rows("x", in),
            .y = rows("y", out),
            .rows = rows_,
            .norm = weights_.optional_norm("norm", in),
            .weight = p.weight,
            .bias = p.bias,
            .scale = request_.real("scale", 1),
            .activation = weights_.activation(),
            .combine = request_.choice<Combine>("combine", {"store", "add", "multiply"}),
            .cap = weights_.soft_cap(),
            .gate = gate.weight,
            .gate_bias = gate.bias};
  }

  Append append() {
    const KeyValues kv = cache();
    const int width = kv.heads * kv.head_size;
    return {.keys = rows("new_keys", width),
            .values = rows("new_values", width),
            .rows = rows_,
            .sequence = integers("sequence", {rows_}),
            .position = integers("position", {rows_}),
            .cache = kv};
  }

  Attend attend() {
    const KeyValues kv = cache();
    const int heads = request_.size("heads"), width = heads * kv.head_size;
    const int queries = request_.integer("mask.queries", 1, rows_, 1);
    VisibleKeys visible{.sequence = integers("sequence", {rows_}),
                        .count = integers("visible", {rows_}),
                        .max_keys = request_.size("max_keys"),
                        .is_prefill = request_.flag("is_prefill")};
    if (request_.has("slot_tables")) {
      const int32_t* all = integers("slot_tables", {kAny, visible.max_keys});
      std::vector<const int32_t*> tables(request_.tensor("slot_tables", job_.inputs).shape[0]);
      for (size_t i = 0; i < tables.size(); ++i) tables[i] = all + i * visible.max_keys;
      visible.slots.tables = job_.backend.upload(tables);
    }
    visible.mask = view_mask(job_.backend, "mask", request_.optional_tensor("mask", job_.inputs),
                             rows_ / queries, heads, queries, visible.max_keys);
    return {.queries = rows("queries", width),
            .y = rows("y", width),
            .rows = rows_,
            .heads = heads,
            .scale = request_.real("scale"),
            .cache = kv,
            .visible = visible,
            .position = integers("position", {rows_}),
            .bias = weights_.optional_distance_bias(heads),
            .window = request_.integer("window", 1, kMaxSize, 0),
            .cap = weights_.soft_cap(),
            .rounds_inputs = request_.flag("rounds_inputs")};
  }

  TopK top_k() {
    const int vocabulary = request_.size("vocabulary"), count = request_.size("count");
    return {.logits = rows(request_.has("y") ? "y" : "logits", vocabulary),
            .rows = rows_,
            .vocabulary = vocabulary,
            .count = count,
            .ids = integers("ids", {rows_, count}),
            .values = floats("values", {rows_, count}),
            .log_sum_exp = floats("log_sum_exp", {rows_}),
            .floors = request_.has("floors") ? floats("floors", {rows_}) : nullptr};
  }

  void run_linear_top_k() {
    const Linear product = linear();
    const TopK top = top_k();
    job_.require_all_read();
    job_.backend.linear_top_k(product, top);
  }

  Sample sample() {
    const int vocabulary = request_.size("vocabulary");
    std::vector<Draw> draws;
    for (float uniform : job_.backend.download(floats("uniform", {rows_}), rows_)) {
      draws.push_back({.temperature = request_.real("temperature"),
                       .top_p = request_.real("top_p"),
                       .min_p = request_.real("min_p", 0),
                       .top_k = request_.integer("top_k", 0, kMaxSize),
                       .uniform = uniform});
    }
    return {.logits = rows("logits", vocabulary),
            .rows = rows_,
            .vocabulary = vocabulary,
            .draws = job_.backend.upload(draws),
            .ids = integers("ids", {rows_}),
            .values = floats("values", {rows_}),
            .log_sum_exp = floats("log_sum_exp", {rows_}),
            .untempered = request_.flag("untempered")};
  }

  Convert convert() {
    const Tensor& from = request_.tensor("x", job_.inputs);
    const Tensor& to = request_.tensor("y", job_.inputs);
    for (const Tensor* side : {&from, &to}) {
      require_float("a converted tensor", *side);
      require_shape("a converted tensor", *side, {rows_});
    }
    return {.from = from.data,
            .to = to.data,
            .from_dtype = from.dtype,
            .to_dtype = to.dtype,
            .count = rows_};
  }

  const Job& job_;
  Record& request_;
  WeightReader weights_;
  int rows_ = 0;
};

}  // namespace

void run_kernel(const Job& job) { SingleKernel(job).run(); }

}  // namespace pf
