// Device memory starts as poison, lies between guard pages, and is out of the host's reach.
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cfenv>
#include <map>
#include <utility>
#include <vector>

#include "emulator.h"

using namespace emulation;

namespace {

// Every allocation has this much unmapped space on both sides.
constexpr size_t kGuardBytes = 1 << 20;
constexpr unsigned char kPoison = 0xff;
constexpr int kMapped = -1;  // Host memory that every device reaches.

struct Mapping : Allocation {
  unsigned char* pages;
  size_t page_bytes;
  int device;         // A device's index, or kMapped.
  bool fresh = true;  // Not yet poisoned.
};

// The key is a mapping's first page. The map is never destroyed, since Paddle frees memory at exit.
auto& mappings = *new std::map<const void*, Mapping>;
auto& opened = *new std::vector<Mapping*>;
// Every load of a kernel is looked up, so the current device's mappings are cached by megabyte.
std::array<Mapping*, 64> recent;
thread_local bool device_runs = false;
struct sigaction earlier_handler;

size_t shadow_bytes(const Mapping& m) { return m.page_bytes / 2 * sizeof(Shadow); }

Mapping* mapping_of(const void* pointer) {
  auto after = mappings.upper_bound(pointer);
  if (after == mappings.begin()) return nullptr;
  Mapping& m = (--after)->second;
  return pointer < m.pages + m.page_bytes ? &m : nullptr;
}

void open_pages(Mapping& m) {
  mprotect(m.pages, m.page_bytes, PROT_READ | PROT_WRITE);
  if (std::exchange(m.fresh, false)) memset(m.pages, kPoison, m.page_bytes);
}

// Pages are opened when they are first touched, since a kernel uses few of the allocations.
void on_segmentation_fault(int, siginfo_t* info, void*) {
  Mapping* m = mapping_of(info->si_addr);
  if (m && device_runs) {
    open_pages(*m);
    return opened.push_back(m);
  }
  if (m) fault("the host touched device memory");
  if (device_runs) fault("out-of-bounds access to device memory");
  sigaction(SIGSEGV, &earlier_handler, nullptr);
}

// Python's faulthandler puts an earlier handler back when pytest ends, and work may run after that.
void catch_segmentation_faults() {
  struct sigaction handler{}, found;
  handler.sa_sigaction = on_segmentation_fault;
  handler.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &handler, &found);
  if (found.sa_sigaction != on_segmentation_fault) earlier_handler = found;
}

void* reserve(size_t bytes, int protection) {
  return mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

}  // namespace

Allocation* emulation::allocation_of(const void* pointer, size_t bytes) {
  Mapping*& m = recent[reinterpret_cast<uintptr_t>(pointer) / kGuardBytes % recent.size()];
  if (m && m->holds(pointer, bytes)) return m;
  Mapping* found = mapping_of(pointer);
  if (!found || !found->holds(pointer, bytes)) return nullptr;
  if (found->device != current_device() && found->device != kMapped) {
    fault("an access to another device's memory");
  }
  if (device_runs) m = found;
  return found;
}

void emulation::as_device(const std::function<void()>& work) {
  catch_segmentation_faults();
  // Paddle Inference makes its thread flush subnormals, which a GPU does not notice.
  std::fenv_t hosts;
  std::fegetenv(&hosts);
  std::fesetenv(FE_DFL_ENV);
  // A stream that waits for an event runs the other stream's work within its own.
  const bool outer = std::exchange(device_runs, true);
  recent = {};
  work();
  recent = {};
  device_runs = outer;
  std::fesetenv(&hosts);
  for (Mapping* m : opened) mprotect(m->pages, m->page_bytes, PROT_NONE);
  opened.clear();
}

// The block is aligned to no more than 16 bytes, like a view into a tensor.
cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  const Lock lock(mutex());
  catch_segmentation_faults();
  const size_t page = getpagesize(), rounded = (bytes + 15) / 16 * 16;
  Mapping m;
  m.bytes = bytes;
  m.device = current_device();
  m.page_bytes = (rounded / page + 1) * page;
  void* whole = reserve(m.page_bytes + 2 * kGuardBytes, PROT_NONE);
  if (whole == MAP_FAILED) return cudaErrorMemoryAllocation;
  m.shadow = static_cast<Shadow*>(reserve(shadow_bytes(m), PROT_READ | PROT_WRITE));
  if (m.shadow == MAP_FAILED) return cudaErrorMemoryAllocation;
  m.pages = static_cast<unsigned char*>(whole) + kGuardBytes;
  *pointer = m.first = m.pages + m.page_bytes - rounded;
  mappings[m.pages] = m;
  opened.reserve(2 * mappings.size());  // The signal handler must not allocate.
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  const Lock lock(mutex());
  Mapping* m = mapping_of(static_cast<char*>(pointer) - 1);  // An empty block starts on its guard.
  if (!m || m->first != pointer) return cudaErrorInvalidValue;
  run_all(m->device);
  munmap(m->pages - kGuardBytes, m->page_bytes + 2 * kGuardBytes);
  munmap(m->shadow, shadow_bytes(*m));
  mappings.erase(m->pages);
  return cudaSuccess;
}

// The host may touch this memory, so its pages stay open.
cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  const Lock lock(mutex());
  if (const cudaError_t status = cudaMalloc(pointer, bytes); status != cudaSuccess) return status;
  mapping_of(*pointer)->device = kMapped;
  open_pages(*mapping_of(*pointer));
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t bytes, cudaStream_t stream) {
  const Lock lock(mutex());
  if (bytes > 0 && !allocation_of(pointer, bytes)) return cudaErrorInvalidValue;
  enqueue(stream, [=] { memset(pointer, value, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemset(void* pointer, int value, size_t bytes) {
  return cudaMemsetAsync(pointer, value, bytes, nullptr);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const Lock lock(mutex());
  const bool upload = kind == cudaMemcpyHostToDevice, download = kind == cudaMemcpyDeviceToHost;
  // A copy may reach either device.
  const auto lies = [&](const void* pointer, bool on_host) {
    const Mapping* m = mapping_of(pointer);
    return on_host ? !m : m && m->holds(pointer, bytes);
  };
  if (bytes > 0 && !(lies(to, download) && lies(from, upload))) return cudaErrorInvalidValue;
  if (is_recording(stream)) return cudaErrorStreamCaptureUnsupported;  // The memory is pageable.
  const auto* first = static_cast<const char*>(from);
  if (upload) {
    enqueue(stream, [to, staged = std::vector<char>(first, first + bytes)] {
      std::copy(staged.begin(), staged.end(), static_cast<char*>(to));
    });
  } else {
    enqueue(stream, [=] { std::copy_n(first, bytes, static_cast<char*>(to)); });
  }
  return cudaSuccess;
}

// The copy comes after the work of the current device's streams, as on CUDA's legacy stream.
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  const Lock lock(mutex());
  run_all(current_device());
  const cudaError_t status = cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  run_all(current_device());
  return status;
}
