// fusion_session opens a session of the core on Paddle's tensors. The op is eager only, so no graph
// holds its handles. engine/_session.py passes them to the core, and to the functions at the end.
#pragma once

#include <unordered_map>

#include "call.h"

// Paddle may have loaded the core of an earlier export first, and that core lacks these functions.
#pragma weak pf_session_open
#pragma weak pf_session_wait
#pragma weak pf_session_close

namespace {

// Keeps the weights for as long as the session lasts and, on a device, gives it Paddle's memory.
struct SessionOwner {
  paddle::Place place;
  std::vector<std::shared_ptr<phi::Allocation>> weights;
  std::unordered_map<void*, std::shared_ptr<phi::Allocation>> blocks{};
  pf_session* session = nullptr;

  static void* allocate(void* owner, int32_t, const pf_tensor* like) {
    SessionOwner& self = *static_cast<SessionOwner*>(owner);
    try {
      paddle::Tensor block = paddle::empty({like->shape[0]}, Dtype::UINT8, self.place);
      return self.blocks.emplace(block.data(), Memory::of(block)).first->first;
    } catch (const std::exception&) {
      return nullptr;  // The core reports how much it asked for.
    }
  }

  static void release(void* owner, void* memory) {
    static_cast<SessionOwner*>(owner)->blocks.erase(memory);
  }
};

// The weights after the model's own are a draft model's. Returns the session and its owner.
Tensors open_session(const Tensors& weights, const std::string& model, const std::string& request,
                     int own_weights) {
  if (!pf_session_open) fail(PF_FAILED, "this process has loaded the core of an earlier release");
  const auto drafts = weights.begin() + std::clamp<int>(own_weights, 0, weights.size());
  Call call({weights.begin(), drafts}, model, request);
  std::for_each(drafts, weights.end(), [&](const auto& weight) { call.add(weight); });
  paddle::Tensor handles = paddle::empty({2}, Dtype::INT64, paddle::CPUPlace());
  auto owner = std::make_unique<SessionOwner>(SessionOwner{call.device.place, call.held()});
  pf_call& arguments = call.arguments();
  arguments.owner = owner.get();
  arguments.allocate = is_cpu(owner->place) ? nullptr : SessionOwner::allocate;
  const pf_status status = pf_session_open(&arguments, SessionOwner::release, &owner->session);
  if (status != PF_OK) fail(status, arguments.message);
  handles.data<int64_t>()[0] = reinterpret_cast<intptr_t>(owner->session);
  handles.data<int64_t>()[1] = reinterpret_cast<intptr_t>(owner.release());
  return {handles};
}

Shapes session_shapes(const Shapes&, const std::string&, const std::string&, int) { return {{2}}; }

Dtypes session_dtypes(const Dtypes&) { return {Dtype::INT64}; }

}  // namespace

// pf_session_wait, with the session's device current and on Paddle's stream.
extern "C" PF_API pf_status pf_ops_session_wait(void* owner, pf_call* call, int64_t* request,
                                                int32_t milliseconds, int64_t* words) {
  const SessionOwner& self = *static_cast<SessionOwner*>(owner);
  try {
    const Device device(self.place);
    call->stream = device.stream();
    return pf_session_wait(self.session, call, request, milliseconds, words);
  } catch (const std::exception& error) {
    std::snprintf(call->message, sizeof call->message, "%s", error.what());
    return PF_FAILED;
  }
}

extern "C" PF_API void pf_ops_session_close(void* owner) {
  const std::unique_ptr<SessionOwner> self(static_cast<SessionOwner*>(owner));
  pf_session_close(self->session);
}
