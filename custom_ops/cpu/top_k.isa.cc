// Each row's best tokens and log-sum-exp, from stored logits or straight from the product that
// makes them. Either way a row is read panel by panel, in any order, and the panels' sums are then
// added in one order, so the two ways give the same bits.
#include <algorithm>
#include <cmath>

#include "core/base/sort_key.h"
#include "cpu/tile.h"
#include "cpu/vector_kernels.h"

namespace pf::cpu::PF_ISA {
namespace {

// The best tokens that one thread has seen of a row, as a heap of sort keys with the worst first.
struct BestTokens {
  int size;
  float threshold;  // No lower logit enters.

  static int64_t bytes(int capacity) { return sizeof(BestTokens) + sizeof(uint64_t) * capacity; }
  uint64_t* keys() { return reinterpret_cast<uint64_t*>(this + 1); }

  void start(const TopK& a, int row) {
    *this = {0, std::max(a.floors ? a.floors[row] : -kInfinity, -__FLT_MAX__)};
  }

  void add(uint64_t key, int capacity) {
    uint64_t* heap = keys();
    if (size == capacity) {
      if (key < heap[0]) return;
      std::pop_heap(heap, heap + size--, std::greater());
    }
    heap[size++] = key;
    std::push_heap(heap, heap + size, std::greater());
    if (size == capacity) threshold = score_of(heap[0]);
  }
};

// For each panel of a row, its largest logit and the sum of e^(logit - largest).
struct PanelSums {
  float *largest, *totals;

  PanelSums(float* memory, int panels) : largest(memory), totals(memory + panels) {}
};

// `logits` are the panel's own.
void read_panel(const TopK& a, int row, int panel, const float* logits, BestTokens& best,
                PanelSums sums) {
  const int first = panel * kPanel, count = std::min(kPanel, a.vocabulary - first);
  float padded[kPanel];
  if (count < kPanel) {
    std::fill(std::copy_n(logits, count, padded), padded + kPanel, -kInfinity);
    logits = padded;
  }
  Vec top = splat(-__FLT_MAX__);
  for (int i = 0; i < kPanel; i += kLanes) top = max(load(logits + i), top);
  const float largest = max_of(top);
  // A panel rarely has a token that enters the list.
  if (a.count > 0 && largest >= best.threshold) {
    // They are listed without a branch for each, which would be mispredicted.
    uint8_t above[kPanel];
    int found = 0;
    const float threshold = best.threshold;
    for (int i = 0; i < kPanel; ++i) above[found] = i, found += logits[i] >= threshold;
    for (int n = 0; n < found; ++n) best.add(sort_key(logits[above[n]], first + above[n]), a.count);
  }
  if (a.wanted && a.wanted[row] / kPanel == panel) a.picked[row] = logits[a.wanted[row] - first];
  if (!a.log_sum_exp) return;
  Vec total{};
  PF_UNROLL
  for (int i = 0; i < kPanel; i += kLanes) total += softmax_weight(load(logits + i) - largest);
  sums.largest[panel] = largest;
  sums.totals[panel] = sum_of(total);
}

void write_row(const TopK& a, int row, BestTokens& best, PanelSums sums) {
  std::sort_heap(best.keys(), best.keys() + best.size, std::greater());
  for (int i = 0; i < a.count; ++i) {
    const int64_t at = int64_t{row} * a.count + i;
    a.ids[at] = i < best.size ? index_of(best.keys()[i]) : -1;
    a.values[at] = i < best.size ? score_of(best.keys()[i]) : -kInfinity;
  }
  if (!a.log_sum_exp) return;
  const int panels = ceil_div(a.vocabulary, kPanel);
  const float largest = largest_of(sums.largest, panels);
  Vec total{};
  for (int p = 0; p < panels; p += kLanes) {
    const Vec fade = exp(load_first(sums.largest + p, panels - p, -kInfinity) - largest);
    total = multiply_add(load_first(sums.totals + p, panels - p), fade, total);
  }
  a.log_sum_exp[row] = largest + std::log(sum_of(total));
}

// Takes a product's outputs in the threads that make them. Each has its own list for every row.
class Ranking final : public OutputReader {
 public:
  Ranking(const TopK& a, int threads)
      : a_(a),
        threads_(threads),
        panels_(ceil_div(a.vocabulary, kPanel)),
        thread_bytes_(round_up(a.rows * BestTokens::bytes(a.count), 2 * kLine)) {}

  int64_t bytes() const {
    return threads_ * thread_bytes_ + round_up(int64_t{8} * a_.rows * panels_, 2 * kLine);
  }

  void start(char* memory) {
    memory_ = memory;
    for (int thread = 0; thread < threads_; ++thread) {
      for (int row = 0; row < a_.rows; ++row) best(thread, row).start(a_, row);
    }
  }

  void read(int thread, int first_row, int rows, int panel, Rows y) const override {
    for (int r = 0, row = first_row; r < rows; ++r, ++row) {
      read_panel(a_, row, panel, y[r], best(thread, row), sums(row));
    }
  }

  void write(int row) const {
    BestTokens& all = best(0, row);
    for (int thread = 1; thread < threads_; ++thread) {
      BestTokens& own = best(thread, row);
      for (int i = 0; i < own.size; ++i) all.add(own.keys()[i], a_.count);
    }
    write_row(a_, row, all, sums(row));
  }

 private:
  BestTokens& best(int thread, int row) const {
    return *reinterpret_cast<BestTokens*>(memory_ + thread * thread_bytes_ +
                                          row * BestTokens::bytes(a_.count));
  }
  PanelSums sums(int64_t row) const {
    return {reinterpret_cast<float*>(memory_ + threads_ * thread_bytes_) + 2 * row * panels_,
            panels_};
  }

  const TopK a_;
  const int threads_, panels_;
  const int64_t thread_bytes_;
  char* memory_ = nullptr;
};

}  // namespace

void top_k(const TopK& a, const Workspace& workspace) {
  const int threads = std::min(workspace.threads_for(int64_t{a.rows} * a.vocabulary), a.rows);
  const int panels = ceil_div(a.vocabulary, kPanel);
  const int64_t list_bytes = BestTokens::bytes(a.count);
  const int64_t thread_bytes = round_up(list_bytes + 8 * panels, 2 * kLine);
  char* memory = workspace.scratch(threads * thread_bytes);
  parallel_for(threads, a.rows, [&](int row, int thread) {
    char* own = memory + thread * thread_bytes;
    BestTokens& best = *reinterpret_cast<BestTokens*>(own);
    const PanelSums sums(reinterpret_cast<float*>(own + list_bytes), panels);
    best.start(a, row);
    for (int p = 0; p < panels; ++p) read_panel(a, row, p, a.logits[row] + p * kPanel, best, sums);
    write_row(a, row, best, sums);
  });
}

void linear_top_k(const Linear& product, const TopK& a, const Workspace& workspace) {
  Ranking ranking(a, workspace.threads);
  Workspace shared = workspace;
  shared.reader = &ranking;
  shared.scratch = [&](int64_t bytes) {
    char* memory = workspace.scratch(ranking.bytes() + bytes);
    ranking.start(memory);
    return memory + ranking.bytes();
  };
  linear(product, shared);
  parallel_for(workspace.threads_for(int64_t{a.rows} * a.vocabulary / 16), a.rows,
               [&](int row, int) { ranking.write(row); });
}

}  // namespace pf::cpu::PF_ISA
