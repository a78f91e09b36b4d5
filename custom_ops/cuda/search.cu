// The kernels that the core writes for a Team, run by blocks of threads.
#include "core/kernels/weigh.h"
#include "core/search/search_rules.h"
#include "cuda/device.cuh"
#include "cuda/launcher.h"

namespace pf::cuda {
namespace {

struct BlockTeam {
  int rank, size;

  PF_DEVICE BlockTeam() : rank(thread_index()), size(thread_count()) {}
  PF_DEVICE void sync() const { __syncthreads(); }
  PF_DEVICE void count_down(int32_t* counter) const { atomicAdd(counter, -1); }
};

// Every slot keeps its row, needed or not, so that a step's shapes never change.
__global__ void schedule_slots(const Search s) {
  take_turn();
  const int slot = blockIdx.x * thread_count() + thread_index();
  if (slot < s.slots()) fill_row(s, slot, slot);
}

__global__ void weigh_heads(const Weigh w) {
  take_turn();
  weigh_head(w, blockIdx.x / w.attention.heads, blockIdx.x % w.attention.heads, BlockTeam());
}

__global__ void edit_rows(const Edit edit, const Search s, const Rows logits) {
  take_turn();
  edit_row(edit, s, blockIdx.x, logits[blockIdx.x], BlockTeam());
}

__global__ void advance_sentences(const Search s) {
  take_turn();
  advance_sentence(s, blockIdx.x, BlockTeam());
}

__global__ void copy_flag(const int32_t* from, int32_t* to) {
  take_turn();
  *to = *from;
}

}  // namespace

void schedule(const Search& s, Launcher& launcher) {
  const int threads = threads_for(s.slots());
  launcher.launch(schedule_slots, ceil_div(s.slots(), threads), threads, 0, s);
}

void weigh(const Weigh& w, Launcher& launcher) {
  const Attend& a = w.attention;
  launcher.launch(weigh_heads, a.rows * a.heads, threads_for(a.span.max_keys), 0, w);
}

void edit(Edit edit, const Search& s, Rows logits, int rows, Launcher& launcher) {
  const int items = edit == Edit::kTemper ? s.options.vocabulary : s.options.max_tokens;
  launcher.launch(edit_rows, rows, threads_for(items), 0, edit, s, logits);
}

void advance(const Search& s, Launcher& launcher) {
  const int64_t items = std::max(s.options.beams * s.options.offers, s.options.max_new_tokens);
  launcher.launch(advance_sentences, s.sentences, threads_for(items), 0, s);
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
