// A custom device for Paddle whose two devices, streams and memory are the CUDA emulator's.
//
// It is linked with the emulated core, under the core's name, so that the ops find that one.
#include <cuda_runtime.h>

#include <vector>

#include "../cuda/emulator.h"
#include "paddle/common/flags.h"
#include "paddle/phi/backends/device_ext.h"

namespace {

C_Status status(cudaError_t error) { return error == cudaSuccess ? C_SUCCESS : C_FAILED; }
cudaStream_t cuda(C_Stream stream) { return reinterpret_cast<cudaStream_t>(stream); }
cudaEvent_t cuda(C_Event event) { return reinterpret_cast<cudaEvent_t>(event); }

// cudaFree would run the queued work, and so hide a missing wait. Blocks that Paddle gives back are
// kept until the host next reads from a device, when that work has run anyway.
auto& retired = *new std::vector<void*>;

void free_retired() {
  const emulation::Lock lock(emulation::mutex());
  for (void* block : retired) cudaFree(block);
  retired.clear();
}

// Paddle names a device in each call, and the current one must stay as it is.
template <class Work>
C_Status on(C_Device device, Work work) {
  int callers = 0;
  cudaGetDevice(&callers);
  cudaSetDevice(device->id);
  const cudaError_t error = work();
  cudaSetDevice(callers);
  return status(error);
}

template <cudaMemcpyKind kKind>
C_Status copy(C_Device device, void* to, const void* from, size_t bytes) {
  on(device, cudaDeviceSynchronize);  // This makes the copy count as a wait.
  return on(device, [&] { return cudaMemcpy(to, from, bytes, kKind); });
}

template <cudaMemcpyKind kKind>
C_Status copy_async(C_Device, C_Stream stream, void* to, const void* from, size_t bytes) {
  return status(cudaMemcpyAsync(to, from, bytes, kKind, cuda(stream)));
}

void describe_devices(C_DeviceInterface& api) {
  api.get_device_count = [](size_t* count) {
    int found = 0;
    const cudaError_t error = cudaGetDeviceCount(&found);
    *count = found;
    return status(error);
  };
  api.get_device_list = [](size_t* devices) {
    int count = 0;
    const cudaError_t error = cudaGetDeviceCount(&count);
    for (int i = 0; i < count; ++i) devices[i] = i;
    return status(error);
  };
  api.set_device = [](C_Device device) { return status(cudaSetDevice(device->id)); };
  api.get_device = [](C_Device device) { return status(cudaGetDevice(&device->id)); };
  api.synchronize_device = [](C_Device device) { return on(device, cudaDeviceSynchronize); };
  api.is_float16_supported = api.is_bfloat16_supported = [](C_Device, bool* supported) {
    *supported = true;
    return C_SUCCESS;
  };
}

void describe_streams(C_DeviceInterface& api) {
  api.create_stream = [](C_Device device, C_Stream* stream) {
    return on(device, [&] {
      return cudaStreamCreateWithFlags(reinterpret_cast<cudaStream_t*>(stream), 0);
    });
  };
  api.destroy_stream = api.synchronize_stream = [](C_Device, C_Stream stream) {
    return status(cudaStreamSynchronize(cuda(stream)));
  };
  api.create_event = [](C_Device, C_Event* event) {
    return status(cudaEventCreateWithFlags(reinterpret_cast<cudaEvent_t*>(event), 0));
  };
  api.destroy_event = [](C_Device, C_Event event) { return status(cudaEventDestroy(cuda(event))); };
  api.record_event = [](C_Device, C_Stream stream, C_Event event) {
    return status(cudaEventRecord(cuda(event), cuda(stream)));
  };
  // Nothing runs until the host waits, so a query must wait too or the event would never come.
  api.query_event = api.synchronize_event = [](C_Device, C_Event event) {
    return status(cudaEventSynchronize(cuda(event)));
  };
  api.stream_wait_event = [](C_Device, C_Stream stream, C_Event event) {
    return status(cudaStreamWaitEvent(cuda(stream), cuda(event)));
  };
}

void describe_memory(C_DeviceInterface& api) {
  api.device_memory_allocate = [](C_Device device, void** pointer, size_t bytes) {
    return on(device, [&] { return cudaMalloc(pointer, bytes); });
  };
  api.device_memory_deallocate = [](C_Device, void* pointer, size_t) {
    const emulation::Lock lock(emulation::mutex());
    retired.push_back(pointer);
    return C_SUCCESS;
  };
  api.device_memory_stats = [](C_Device, size_t* total, size_t* free) {
    *total = *free = size_t{16} << 30;
    return C_SUCCESS;
  };
  api.device_min_chunk_size = [](C_Device, size_t* bytes) {
    *bytes = 16;
    return C_SUCCESS;
  };
  api.memory_copy_h2d = copy<cudaMemcpyHostToDevice>;
  api.memory_copy_d2h = [](C_Device device, void* to, const void* from, size_t bytes) {
    const C_Status copied = copy<cudaMemcpyDeviceToHost>(device, to, from, bytes);
    free_retired();
    return copied;
  };
  api.memory_copy_d2d = copy<cudaMemcpyDeviceToDevice>;
  api.memory_copy_p2p = [](C_Device target, C_Device source, void* to, const void* from,
                           size_t bytes) {
    on(target, cudaDeviceSynchronize);
    return copy<cudaMemcpyDeviceToDevice>(source, to, from, bytes);
  };
  // Downloads are never queued. For an op that falls back to the CPU, a predictor downloads on a
  // stream of its own, which does not wait for the other streams.
  api.async_memory_copy_h2d = copy_async<cudaMemcpyHostToDevice>;
  api.async_memory_copy_d2d = copy_async<cudaMemcpyDeviceToDevice>;
}

}  // namespace

[[gnu::visibility("default")]] void InitPlugin(CustomRuntimeParams* parameters) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(parameters);
  static char type[] = PF_DEVICE_TYPE;
  parameters->device_type = parameters->sub_device_type = type;
  // Paddle then pools no memory, so each tensor has its own poison and guard pages.
  paddle::flags::SetFlagValue("free_idle_chunk", "true");
  describe_devices(*parameters->interface);
  describe_streams(*parameters->interface);
  describe_memory(*parameters->interface);
}
