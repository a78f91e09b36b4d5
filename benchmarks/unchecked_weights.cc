// c_program.py links this in place of core/export/stored_weights.cc, to time loading without
// checks.
#include <sys/mman.h>

#include "core/base/basics.h"
#include "core/export/stored_weights.h"

pf::StoredWeights::StoredWeights(const Folder& folder, std::vector<Tensor>& tensors) {
  const auto file = folder.open(kWeightsFile);
  const size_t size = file->size() + kCacheLine * tensors.size();
  char* next = static_cast<char*>(
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  madvise(next, size, MADV_HUGEPAGE);
  mapping_.reset(next, [size](void* start) { munmap(start, size); });
  for (Tensor& tensor : tensors) {
    uint32_t header[64];
    file->read(header, 20);
    file->read(header, header[4]);
    file->read(tensor.data = next, byte_count(tensor));
    next += round_up(byte_count(tensor), kCacheLine);
  }
}
