// pf_kernel: runs one kernel on the caller's tensors, so one suite can test every back end.
// Shapes are checked, but the values in index tensors are the caller's to keep in range.
#include "core/cache/views.h"
#include "core/model/model.h"
#include "core/runtime/job.h"

namespace pf {
namespace {

class SingleKernel {
 public:
  explicit SingleKernel(const Job& job)
      : job_(job),
        request_(job.request()),
        weights_(request_, job.inputs, job.backend, request_.flag("byte_inputs")) {}

  void run() {
    const std::string_view kernel = request_.kind();
    rows_ = request_.size("rows");
    if (kernel == "embed") return launch(&Backend::embed, embed());
    if (kernel == "normalize") return launch(&Backend::normalize, normalize());
    if (kernel == "rotate") return launch(&Backend::rotate, rotate());
    if (kernel == "routed") return route();
    if (kernel == "linear") return launch(&Backend::linear, linear());
    if (kernel == "append") return launch(&Backend::append, append());
    if (kernel == "attend") return launch(&Backend::attend, attend());
    if (kernel == "top_k") return launch(&Backend::top_k, top_k());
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

  // The tensor's own width is the stride.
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
    return {rows("y", width),
            rows_,
            integers("tokens", {rows_}),
            integers("position", {rows_}),
            e.table,
            e.scale,
            e.zero_id,
            e.positions};
  }

  Normalize normalize() {
    const int width = request_.size("width");
    return {
        rows("x", width),    rows("y", width), rows_, width, weights_.optional_norm("norm", width),
        request_.flag("add")};
  }

  Rotate rotate() {
    const int heads = request_.size("heads"), key_heads = request_.size("cache_heads");
    const int size = request_.size("head_size");
    return {rows("x", checked_size("the width", {heads + key_heads, size})),
            rows_,
            heads,
            key_heads,
            size,
            weights_.optional_norm("query_norm", size),
            weights_.optional_norm("key_norm", size),
            weights_.optional_rotary(size),
            request_.real("rotary_scale", 1),
            integers("position", {rows_})};
  }

  // The three kernels that take rows to their experts and back.
  void route() {
    Backend& backend = job_.backend;
    const int experts = request_.size("experts"), chosen = request_.size("chosen");
    const int choices = checked_size("rows x chosen", {rows_, chosen});
    const Routing routing{rows_,
                          experts,
                          chosen,
                          integers("expert", {rows_, chosen}),
                          floats("logit", {rows_, chosen}),
                          backend.temporary<int32_t>(experts + 1),
                          backend.temporary<int32_t>(choices),
                          backend.temporary<int32_t>(choices)};
    Linear sorted = linear(experts);
    const int out = sorted.weight.out;
    const Rows results{backend.temporary<float>(product({choices, out})), out};
    const Mix mix{results, sorted.y, out, routing, floats("log_sum_exp", {rows_}), sorted.combine};
    sorted.y = results;
    sorted.rows = choices;
    sorted.combine = Combine::kStore;
    launch(&Backend::group, routing);
    backend.routed({sorted, routing, true});
    backend.mix(mix);
  }

  Linear linear(int experts = 0) {
    const int in = request_.size("inputs"), out = request_.size("outputs");
    const Projection p = experts > 0 ? weights_.first_expert("weight", in, out, experts)
                                     : weights_.projection("weight", in, out);
    return {rows("x", in),
            rows("y", out),
            rows_,
            weights_.optional_norm("norm", in),
            p.weight,
            p.bias,
            request_.real("scale", 1),
            weights_.activation(),
            request_.choice<Combine>("combine", {"store", "add", "multiply"}),
            weights_.soft_cap()};
  }

  Append append() {
    const KeyValues kv = cache();
    const int width = kv.heads * kv.head_size;
    return {rows("new_keys", width),       rows("new_values", width),     rows_,
            integers("sequence", {rows_}), integers("position", {rows_}), kv};
  }

  Attend attend() {
    const KeyValues kv = cache();
    const int heads = request_.size("heads"), width = heads * kv.head_size;
    const int queries = request_.integer("mask.queries", 1, rows_, 1);
    VisibleKeys span{integers("sequence", {rows_}),
                     integers("visible", {rows_}),
                     request_.size("max_keys"),
                     nullptr,
                     {}};
    span.in_runs = request_.flag("in_runs");
    if (request_.has("ancestry")) span.ancestry = integers("ancestry", {kAny, span.max_keys});
    span.mask = view_mask(job_.backend, "mask", request_.optional_tensor("mask", job_.inputs),
                          rows_ / queries, heads, queries, span.max_keys);
    return {rows("queries", width),
            rows("y", width),
            rows_,
            heads,
            request_.real("scale"),
            kv,
            span,
            integers("position", {rows_}),
            weights_.optional_distance_bias(heads),
            request_.integer("window", 1, kMaxSize, 0),
            weights_.soft_cap()};
  }

  TopK top_k() {
    const int vocabulary = request_.size("vocabulary"), count = request_.size("count");
    return {.logits = rows("logits", vocabulary),
            .rows = rows_,
            .vocabulary = vocabulary,
            .count = count,
            .ids = integers("ids", {rows_, count}),
            .values = floats("values", {rows_, count}),
            .log_sum_exp = floats("log_sum_exp", {rows_}),
            .floors = request_.has("floors") ? floats("floors", {rows_}) : nullptr};
  }

  Sample sample() {
    const int vocabulary = request_.size("vocabulary");
    std::vector<Draw> draws;
    for (float uniform : job_.backend.download(floats("uniform", {rows_}), rows_)) {
      draws.push_back({request_.real("temperature"), request_.real("top_p"),
                       request_.integer("top_k", 0, kMaxSize), uniform});
    }
    return {rows("logits", vocabulary),
            rows_,
            vocabulary,
            job_.backend.upload(draws),
            integers("ids", {rows_}),
            floats("values", {rows_}),
            floats("log_sum_exp", {rows_})};
  }

  Convert convert() {
    const Tensor& from = request_.tensor("x", job_.inputs);
    const Tensor& to = request_.tensor("y", job_.inputs);
    for (const Tensor* side : {&from, &to}) {
      require_float("a converted tensor", *side);
      require_shape("a converted tensor", *side, {rows_});
    }
    return {from.data, to.data, from.dtype, to.dtype, rows_};
  }

  const Job& job_;
  Record& request_;
  WeightReader weights_;
  int rows_ = 0;
};

}  // namespace

void run_kernel(const Job& job) { SingleKernel(job).run(); }

}  // namespace pf
