// The functions of paddle_fast.h: picks the back end, and keeps exceptions from crossing.
#include <cstdio>

#include "core/api/guard.h"
#include "core/model/ranks.h"
#include "core/runtime/session.h"

namespace pf {
namespace {

#ifdef PF_WITH_CUDA
constexpr bool kWithCuda = true;
#else
constexpr bool kWithCuda = false;
#endif

#ifndef PF_WITH_CUDA
[[noreturn]] void refuse_device(const char* type, int device) {
  fail(PF_INVALID, "the weights are on ", type, ":", device,
       ", but this paddle_fast was built without CUDA; `paddle-fast doctor` says why");
}
#endif

void set_message(pf_call* call, const char* text) {
  std::snprintf(call->message, sizeof call->message, "%s", text);
}

template <class Work>
pf_status guarded(pf_call* call, Work work) {
  return catching(work, [&](const char* text) { set_message(call, text); });
}

pf_status run(pf_call* call, void (*entry)(const Job&)) {
  const DefaultArithmetic arithmetic;
  return guarded(call, [&] {
    std::vector<Record> records = parse_records(call->request);
    TensorList inputs("input", call->inputs, call->input_count);
    const int threads = records[0].integer("threads", 1, kMaxSize, 0);
    Allocator allocator(*call);
    const auto backend = make_backend(allocator, threads);
    const DeviceScope device(*backend, call->stream);
    entry({*call, allocator, *backend, threads, records, inputs});
  });
}

void fingerprint(const Job& job) {
  const bool whole = job.request().flag("whole");
  job.require_all_read();
  TensorList list("weight", job.call.weights, job.call.weight_count);
  std::vector<Tensor> weights;
  for (int i = 0; i < list.size(); ++i)
    require_float("a weight", weights.emplace_back(list.take(i)));
  require(!weights.empty(), "there is no weight to fingerprint");
  void* out = job.backend.allocate(0, tensor_like(PF_INT32, {list.size(), kFingerprintSize}));
  job.backend.fingerprint({.tensors = job.backend.upload(weights),
                           .count = list.size(),
                           .whole = whole,
                           .out = static_cast<uint32_t*>(out)});
}

}  // namespace

std::unique_ptr<Backend> make_backend(Allocator& allocator, int threads) {
  if (allocator.device() == PF_CPU) return make_cpu_backend(allocator, threads);
#ifdef PF_WITH_CUDA
  return make_cuda_backend(allocator);
#else
  refuse_device("gpu", allocator.device());
#endif
}

}  // namespace pf

struct pf_session : pf::Session {
  using Session::Session;
};

pf_status pf_forward(pf_call* call) { return pf::run(call, pf::forward); }
pf_status pf_generate(pf_call* call) { return pf::run(call, pf::generate); }
pf_status pf_score(pf_call* call) { return pf::run(call, pf::score); }
pf_status pf_fingerprint(pf_call* call) { return pf::run(call, pf::fingerprint); }
pf_status pf_kernel(pf_call* call) { return pf::run(call, pf::run_kernel); }

pf_status pf_session_open(pf_call* call, pf_release release, pf_session** session) {
  const pf::DefaultArithmetic arithmetic;
  return pf::guarded(call, [&] { *session = new pf_session(*call, release); });
}

void pf_session_close(pf_session* session) {
  if (session && !session->is_parents()) delete session;
}

pf_status pf_session_add(pf_session* session, pf_call* call, int64_t* request) {
  const pf::DefaultArithmetic arithmetic;
  return pf::guarded(call, [&] { *request = session->add(*call); });
}

pf_status pf_session_wait(pf_session* session, pf_call* call, int64_t* request,
                          int32_t milliseconds, int64_t* words) {
  const pf::DefaultArithmetic arithmetic;
  return pf::guarded(call, [&] { *words = session->wait(*request, milliseconds, call->stream); });
}

pf_status pf_session_read(pf_session* session, pf_call* call, int64_t request, int32_t* words,
                          int64_t count) {
  return pf::guarded(call, [&] { session->read(request, words, count); });
}

void pf_session_cancel(pf_session* session, int64_t request) {
  pf_call unread;
  pf::guarded(&unread, [&] { session->cancel(request, false); });
}

void pf_session_release(pf_session* session, int64_t request) {
  pf_call unread;
  pf::guarded(&unread, [&] { session->cancel(request, true); });
}

pf_status pf_session_describe(pf_session* session, pf_call* call) {
  return pf::guarded(call, [&] { pf::set_message(call, session->describe().c_str()); });
}

void pf_set_interrupt_check(pf_interrupt_check check) { pf::interrupt_check = check; }
void pf_set_collectives(const pf_collectives* table) { pf::set_collectives(*table); }

pf_status pf_swap_device(pf_call* call) {
  return pf::guarded(call, [&] {
#ifdef PF_WITH_CUDA
    call->device = pf::swap_cuda_device(call->request, call->device);
#else
    pf::refuse_device(call->request, call->device);
#endif
  });
}

pf_status pf_describe(pf_call* call) {
  return pf::guarded(call, [&] {
    const std::string cuda = pf::kWithCuda ? " cuda=1" : " cuda=0";
    pf::set_message(call, (pf::describe_cpu() + cuda + pf::describe_limits()).c_str());
  });
}
