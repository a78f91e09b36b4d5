// Paddle's devices: the current one, its stream, and tensors that are made on it or moved to it.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "errors.h"
#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/tensor_utils.h"

// GPUContext::stream and CustomContext::stream. GetCurrentCUDAStream(place) gives the same stream,
// but in a class whose header needs cuDNN's; this way the ops compile without any CUDA header. They
// are weak, since a build of Paddle has only its own kinds of context.
[[gnu::weak]] void* gpu_stream(const phi::DeviceContext*) asm("_ZNK3phi10GPUContext6streamEv");
[[gnu::weak]] void* custom_stream(const phi::DeviceContext*) asm(
    "_ZNK3phi13CustomContext6streamEv");

namespace {

bool is_gpu(const paddle::Place& place) { return place.GetType() == phi::AllocationType::GPU; }
bool is_cpu(const paddle::Place& place) { return place.GetType() == phi::AllocationType::CPU; }
bool is_host(const paddle::Place& place) {
  return is_cpu(place) || place.GetType() == phi::AllocationType::GPUPINNED;
}

// This pool knows a predictor's own stream, which the one in paddle::experimental may not.
const phi::DeviceContext& context_of(const paddle::Place& place) {
  return *phi::DeviceContextPool::Instance().Get(place);
}

// Only Paddle may make one: the size of the class depends on how Paddle was built.
phi::DenseTensor& dense(const paddle::Tensor& tensor) {
  return static_cast<phi::DenseTensor&>(*tensor.impl());
}

// Makes a place's device the current one while it lives. Paddle's functions take the memory and
// the stream of the current device, whichever their tensors are on.
class Device {
 public:
  explicit Device(const paddle::Place& place) : place(place) {
    if (is_cpu(place)) return;
    const bool custom = place.GetType() == phi::AllocationType::CUSTOM;
    type_ = custom ? place.GetDeviceType() : phi::AllocationTypeStr(place.GetType());
    swap_.request = type_.c_str();
    swap_.device = place.GetDeviceId();
    if (const pf_status status = pf_swap_device(&swap_); status != PF_OK) {
      fail(status, swap_.message);
    }
  }
  Device(const Device&) = delete;

  ~Device() {
    if (!is_cpu(place)) pf_swap_device(&swap_);
  }

  int32_t ordinal() const { return is_cpu(place) ? int32_t{PF_CPU} : place.GetDeviceId(); }

  void* stream() const {
    if (is_cpu(place)) return nullptr;
    const auto stream_of = is_gpu(place) ? gpu_stream : custom_stream;
    if (!stream_of)
      fail(PF_FAILED, "this build of Paddle does not give an op the stream of ", place);
    return stream_of(&context_of(place));
  }

  // Paddle 2 refuses an output that has no memory, so a tensor without elements gets some too.
  paddle::Tensor new_tensor(const std::vector<int64_t>& shape, paddle::DataType dtype) const {
    if (std::find(shape.begin(), shape.end(), 0) == shape.end())
      return paddle::empty(shape, dtype, place);
    paddle::Tensor tensor = paddle::empty({1}, dtype, place);
    dense(tensor).Resize(phi::DDim(shape.data(), shape.size()));
    return tensor;
  }

  // `from` is anywhere. `to` is here, has as many elements and takes its shape, in stream order.
  void copy(const paddle::Tensor& from, const paddle::Tensor& to) const {
    const paddle::Place source = from.place();
    const bool moves = source != place;
    if (moves && !is_host(source)) context_of(source).Wait();
    const auto& context = context_of(is_cpu(place) && !is_host(source) ? source : place);
    phi::DenseTensorMeta meta = dense(to).meta();
    meta.layout = from.layout();  // Paddle 2 aborts if they differ.
    dense(to).set_meta(meta);
    phi::Copy(context, dense(from), place, false, &dense(to));
    // CUDA stages pageable memory at once. Any other might be freed before a queued copy reads it.
    if (!moves || is_cpu(source)) return;
    context.Wait();
    // A copy between two devices leaves the source's as the current one.
    pf_call again = swap_;
    again.device = ordinal();
    if (!is_cpu(place)) pf_swap_device(&again);
  }

  // The tensor itself if it is here. Paddle moves no input for a custom op, and a DataLoader's
  // batches are in pinned memory.
  paddle::Tensor fetch(const paddle::Tensor& tensor) const {
    if (!is_elsewhere(tensor)) return tensor;
    const paddle::Tensor here = new_tensor(tensor.shape(), tensor.dtype());
    copy(tensor, here);
    return here;
  }

  bool is_elsewhere(const paddle::Tensor& tensor) const {
    return tensor.numel() > 0 && tensor.initialized() && tensor.place() != place;
  }

  const paddle::Place place;

 private:
  std::string type_;
  pf_call swap_{};  // Holds the caller's device.
};

}  // namespace
