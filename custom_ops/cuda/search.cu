// The kernels that the core writes for a ThreadGroup, run by blocks of threads.
#include "core/search/advance.h"
#include "core/search/logits_processors.h"
#include "core/search/schedule.h"
#include "cuda/device.cuh"
#include "cuda/launcher.h"

namespace pf::cuda {
namespace {

struct Block {
  int rank, size;

  PF_DEVICE Block() : rank(thread_index()), size(thread_count()) {}
  PF_DEVICE void sync() const { __syncthreads(); }
  PF_DEVICE int add(int32_t* counter, int n) const { return atomicAdd(counter, n); }

  // A bitonic sort of all the keys. In this form every comparison puts the larger key first, so a
  // count that is no power of two needs no padding.
  PF_DEVICE void sort(uint64_t* keys, int count, int) const {
    for (int run = 1; run < count; run *= 2) {
      for (int distance = run; distance > 0; distance /= 2) {
        for (int i = rank; i < count; i += size) {
          const int partner = i ^ (distance == run ? 2 * run - 1 : distance);
          if (partner < i || partner >= count) continue;
          const uint64_t first = keys[i], second = keys[partner];
          if (first < second) keys[i] = second, keys[partner] = first;
        }
        sync();
      }
    }
  }
};

// Every beam keeps its row, needed or not, so that a step's shapes never change.
__global__ void schedule_beams(const SearchBatch batch) {
  begin_kernel();
  const int row = blockIdx.x * thread_count() + thread_index(), beams = batch.options.beams;
  if (row < batch.total_beams()) fill_row(batch[row / beams], row % beams, row);
}

template <class T>
__global__ void probabilities_of_heads(const AttentionProbabilities w) {
  begin_kernel();
  const T* keys = static_cast<const T*>(w.attention.cache.keys.data);
  const auto key_at = [&](int64_t index) { return widen(keys[index]); };
  const int heads = w.attention.heads;
  head_probabilities(w, blockIdx.x / heads, blockIdx.x % heads, key_at, Block());
}

__global__ void process_rows(const Processor processor, const SearchBatch batch,
                             const Rows logits) {
  begin_kernel();
  process_row(processor, batch, blockIdx.x, logits[blockIdx.x], Block());
}

__global__ void set_floors_of_sentences(const SearchBatch batch) {
  begin_kernel();
  set_sentence_floors(batch[blockIdx.x], Block());
}

__global__ void advance_sentences(const SearchBatch batch) {
  begin_kernel();
  advance_sentence(batch[blockIdx.x], Block());
}

__global__ void copy_flag(const int32_t* from, int32_t* to) {
  begin_kernel();
  *to = *from;
}

}  // namespace

void schedule(const SearchBatch& s, Launcher& launcher) {
  const int threads = threads_for(s.total_beams());
  launcher.launch(schedule_beams, ceil_div(s.total_beams(), threads), threads, 0, s);
}

void attention_probabilities(const AttentionProbabilities& w, Launcher& launcher) {
  const Attend& a = w.attention;
  with_type(a.cache.dtype, [&](auto type) {
    launcher.launch(probabilities_of_heads<decltype(type)>, a.rows * a.heads,
                    threads_for(a.visible.max_keys), 0, w);
  });
}

void process_logits(Processor processor, const SearchBatch& s, Rows logits, int rows,
                    Launcher& launcher) {
  launcher.launch(process_rows, rows, threads_for(s.work_of(processor)), 0, processor, s, logits);
}

void set_floors(const SearchBatch& s, Launcher& launcher) {
  launcher.launch(set_floors_of_sentences, s.count, threads_for(4 * s.options.candidates), 0, s);
}

void advance(const SearchBatch& s, Launcher& launcher) {
  const int64_t items = std::max(s.options.beams * s.options.candidates, s.max_length);
  launcher.launch(advance_sentences, s.count, threads_for(items), 0, s);
}

bool kernels_may_start_early() {
  cudaFuncAttributes loaded{};
  int driver = 0;
  check(cudaFuncGetAttributes(&loaded, copy_flag), "loading the kernels");
  check(cudaDriverGetVersion(&driver), "loading the kernels");
  return loaded.ptxVersion >= 90 && std::min(driver, CUDART_VERSION) >= 12030;
}

void publish(const int32_t* from, int32_t* to, Launcher& launcher) {
  launcher.launch(copy_flag, 1, 1, 0, from, to);
}

}  // namespace pf::cuda
