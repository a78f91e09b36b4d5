// What a Session is given: its model, and each request.
#include <pthread.h>

#include <algorithm>

#include "core/cache/layouts.h"
#include "core/runtime/session.h"

namespace pf {
namespace {

// Beyond about 128 beams a CPU's step is bound by arithmetic. This leaves room for two large calls.
constexpr int kMostBeamsOnHost = 1024;
// The least default room for prefixes. A larger model gets half the size of its weights.
constexpr int kPrefixMegabytes = 256;

unsigned forks_so_far() {
  static std::atomic<unsigned> forks{0};
  [[maybe_unused]] static const int counting = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return forks;
}

template <class T>
const T* keep(const T* values, int64_t count, std::vector<T>& copy) {
  if (values) copy.assign(values, values + count);
  return values ? copy.data() : nullptr;
}

}  // namespace

Session::Session(const pf_call& call, pf_release release)
    : forks_(forks_so_far()), allocator_(call, release) {
  std::vector<Record> records = parse_records(call.request);
  const int threads = records[0].integer("threads", 1, kMaxSize, 0);
  const bool copies = records[0].flag("copy_decoder");
  records[0].require_all_read();
  weights_backend_ = make_backend(allocator_, threads);
  const DeviceScope device(*weights_backend_, call.stream);
  stacks_ = read_model(call, *weights_backend_);
  kind_of_sources(stacks_);
  shape_ = pool_shape(stacks_.back());
  for (int i = 0; i < call.weight_count; ++i) weight_bytes_ += byte_count(call.weights[i]);
  batch_.emplace(allocator_, stacks_, threads, call.device == PF_CPU ? kMostBeamsOnHost : INT_MAX);
  if (copies) batch_->drafter().use_copy();
  TensorList draft_weights("draft weight", call.inputs, call.input_count);
  if (records.size() == 1) {
    draft_weights.require_all_used();
  } else {
    batch_->drafter().use_model(
        read_model({records.begin() + 1, records.end()}, draft_weights, *weights_backend_));
  }
}

bool Session::is_parents() const { return forks_ != forks_so_far(); }

// The inputs are on the host, so this needs neither the device nor the lock.
std::shared_ptr<Request> Session::read_request(const pf_call& call) const {
  pf_call on_host{};
  on_host.device = PF_CPU;
  Allocator allocator(on_host);
  const auto backend = make_cpu_backend(allocator, 1);
  std::vector<Record> records = parse_records(call.request);
  TensorList inputs("input", call.inputs, call.input_count);
  Record& fields = records[0];

  const Delivery delivery = fields.choice<Delivery>("deliver", {"rows", "tokens", "whole"});
  const RowQueue::Bounds bounds{.beams = fields.integer("live_beams", 1, kMaxSize, INT_MAX),
                                .tokens = fields.integer("live_tokens", 1, kMaxSize, INT_MAX)};
  const bool holds = fields.flag("hold");
  const int timeout_ms = fields.integer("timeout_ms", 0, INT_MAX, -1);
  const bool is_split = batch_->is_split();
  require(timeout_ms < 0 || !is_split, "a split model takes no timeout");

  // Half of the limit is left for the rows that have started to grow into, and for the workspace.
  MemoryBounds memory{Limit::megabytes(allocator_.device() == PF_CPU, weight_bytes_)};
  const int room = std::max<int64_t>(kPrefixMegabytes, weight_bytes_ / 2000000);
  const int64_t prefixes = size_from_environment("PADDLE_FAST_PREFIX_MEGABYTES", room, 0);
  memory.prefix_bytes = is_split ? 0 : prefixes * 1000000;
  if (!is_split) memory.shared_bytes = memory.megabytes.value() * int64_t{500000};

  const Job job{call, allocator, *backend, 1, records, inputs};
  const auto r = std::make_shared<Request>(read_generation_request(job, stacks_), memory);
  require_room(*r, shape_);
  require(
      delivery != Delivery::kTokens || (r->options.beams == 1 && r->options.rule == BeamRule::kV1),
      "tokens are delivered only under the rule v1, with one beam");
  r->delivery = delivery;
  r->bounds = bounds;
  r->holds = holds;
  if (timeout_ms >= 0) r->deadline = Clock::now() + std::chrono::milliseconds(timeout_ms);
  r->on_host = true;
  if (const auto& floats = r->sources.floats) {
    r->floats = keep(r->sources.as_float32(*backend), element_count(*floats), r->host_floats);
    r->sources.floats =
        tensor_like(PF_FLOAT32, {r->sources.sentences(), r->sources.width, floats->shape[2]});
    r->sources.floats->data = r->host_floats.data();
  }
  keep(r->token_texts.bytes, r->token_texts.size, r->host_token_bytes);
  keep(r->token_texts.starts, r->options.vocabulary + 1, r->host_token_starts);
  return r;
}

}  // namespace pf
