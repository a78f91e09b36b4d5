// What the linear kernels for float and for quantised weights share. A panel is 64 columns of
// weights, and a block is some rows of a panel.
#pragma once

#include <algorithm>

#include "cpu/normalize.h"
#include "cpu/thread_pool.h"
#include "cpu/tile.h"
#include "cpu/vector_kernels.h"

namespace pf::cpu::PF_ISA {

// How many bytes ahead weights are asked for, to cover the latency of a busy memory.
constexpr int kPrefetchDistance = 8192;

// Prefetches the next block evenly while the tiles work through this one.
struct Prefetcher {
  const char* next;
  int64_t step;

  template <int kLines, bool kIntoL1 = false>
  void fetch() {
    PF_UNROLL
    for (int line = 0; line < kLines; ++line)
      __builtin_prefetch(next + line * kLine, 0, kIntoL1 ? 3 : 2);
    next += step;
  }
};

// One thread's piece of a product: some rows times some neighbouring panels.
template <class Inputs>
struct WorkItem {
  const Inputs* x;  // [blocks, rows]
  Rows y;           // From the item's first column on.
  int rows;
  int first_panel, panels;
  float* sums;  // [panels, rows, kPanel], zeroed, followed by Plan::scratch_floats more.
};

// Applies the epilogue and writes an item's outputs. read(sums, column) loads one vector of a row's
// sums. `a` and `item` are passed by value, so the compiler knows that no store changes them.
template <class Inputs, class Read>
__attribute__((noinline)) void finish(const Linear a, const WorkItem<Inputs> item, Read read) {
  constexpr int kVectors = kPanel / kLanes;
  const float* sums = item.sums;
  for (int panel = 0; panel < item.panels; ++panel) {
    // A last panel that is not whole goes through padded copies.
    const int first = (item.first_panel + panel) * kPanel;
    const int columns = std::min(kPanel, a.weight.out - first);
    alignas(kLine) float padded_bias[kPanel], padded_y[kPanel];
    const float* bias = a.bias ? a.bias + first : nullptr;
    if (columns < kPanel) {
      std::fill_n(padded_y, kPanel, 0.0f);
      if (bias) std::fill(std::copy_n(bias, columns, padded_bias), padded_bias + kPanel, 0.0f);
      if (bias) bias = padded_bias;
    }
    for (int r = 0; r < item.rows; ++r, sums += kPanel) {
      float* const own = item.y[r] + panel * kPanel;
      float* const y = columns < kPanel ? padded_y : own;
      if (y != own && a.combine != Combine::kStore) std::copy_n(own, columns, y);
      // Each choice is made once for a row, whose vectors then hide each other's latency.
      Vec v[kVectors];
      const auto apply = [&](auto step) __attribute__((always_inline)) {
        PF_UNROLL
        for (int i = 0; i < kVectors; ++i) v[i] = step(v[i], i * kLanes);
      };
      PF_UNROLL
      for (int i = 0; i < kVectors; ++i) v[i] = read(sums, i * kLanes) * a.scale;
      if (bias) apply([&](Vec x, int c) { return x + load(bias + c); });
      with_activation(a.activation, [&](auto activate) __attribute__((always_inline)) {
        apply([&](Vec x, int) { return activate(x); });
      });
      if (a.cap > 0) apply([&](Vec x, int) { return soft_cap(x, a.cap); });
      if (a.combine == Combine::kAdd) apply([&](Vec x, int c) { return x + load(y + c); });
      if (a.combine == Combine::kMultiply) apply([&](Vec x, int c) { return x * load(y + c); });
      apply([&](Vec x, int c) { return store(y + c, x), x; });
      if (y != own) std::copy_n(y, columns, own);
    }
  }
}

struct Plan {
  int panels_per_item;  // An item gets about this many panels, to read side by side.
  int scratch_floats = 0;
};

// Normalises `rows` rows, in `spare`, and cuts them into Inputs [blocks, rows]: each is the part of
// a row that is multiplied by one block.
template <class Inputs>
__attribute__((noinline)) void stage(const Linear& a, int first, int rows, float* spare,
                                     Inputs* staged) {
  const int width = a.weight.in;
  // Other cores wrote parts of the rows, and their lines should be on the way together.
  constexpr int kRowsAhead = 4;
  const auto request = [&](int row) {
    for (int k = 0; row < rows && k < width; k += kLine / 4)
      __builtin_prefetch(a.x[first + row] + k);
  };
  for (int row = 0; row < kRowsAhead; ++row) request(row);
  for (int row = 0; row < rows; ++row) {
    request(row + kRowsAhead);
    float* x = a.x[first + row];
    if (a.norm.kind != NormKind::kNone) {
      normalize_row(x, spare, width, a.norm);
      x = spare;
    }
    Inputs* to = staged + row;
    int k = 0;
    for (; k + Inputs::kSize <= width; k += Inputs::kSize, to += rows)
      to->set(x + k, Inputs::kSize);
    if (k < width) to->set(x + k, width - k);
  }
}

// Calls compute(product, item) on the pool, to cover all rows and panels. The rows are cut into
// batches, and a thread stages a batch for itself when it comes to it. That is cheaper than a
// barrier and another core's cache, and with enough rows each thread has batches of its own.
template <class Inputs, class Compute>
void for_each_work_item(const Linear& a, const Workspace& workspace, Plan plan, Compute compute) {
  // Staged inputs are reread for every panel, and weights for every batch.
  constexpr int64_t kStagedBytes = 768 << 10;
  constexpr int kFewestRows = 60, kMostRows = 192;
  // With this many rows of its own, a thread's arithmetic hides its reading of all the weights.
  constexpr int kOwnRows = 24;
  const Matrix& w = a.weight;
  const int threads = workspace.threads_for(int64_t{w.in} * w.out * std::min(a.rows, 6));
  const int64_t row_bytes = ceil_div(w.in, Inputs::kSize) * sizeof(Inputs);
  const int most_rows = std::clamp<int64_t>(kStagedBytes / row_bytes, kFewestRows, kMostRows);
  const int fewest_batches = ceil_div(a.rows, most_rows);
  const int wanted_batches =
      std::max(fewest_batches, std::min(round_up(fewest_batches, threads), a.rows / kOwnRows));
  const int batch = ceil_div(a.rows, wanted_batches);
  const int batches = ceil_div(a.rows, batch);

  const int panels = ceil_div(w.out, kPanel), side_by_side = plan.panels_per_item;
  const int rounds = std::max(1, ceil_div(panels - side_by_side, threads * side_by_side));
  const int parts = side_by_side == 1 ? panels : std::min(panels, rounds * threads);
  // A thread's memory holds a normalised row or an item's sums, then an item's outputs if they go
  // to a reader, and then the staged inputs.
  const OutputReader* reader = workspace.reader;
  const int64_t item_floats = ceil_div(panels, parts) * batch * kPanel;
  const int64_t outputs_at =
      std::max<int64_t>(item_floats + plan.scratch_floats, round_up(w.in, kPanel));
  const int64_t work_floats = outputs_at + (reader ? item_floats : 0);
  const int64_t thread_bytes = round_up(4 * work_floats + batch * row_bytes, 2 * kLine);
  char* memory = workspace.scratch(threads * thread_bytes);

  const auto run_item = [=](int i, int thread, int previous) {
    auto* work = reinterpret_cast<float*>(memory + thread * thread_bytes);
    auto* staged = reinterpret_cast<Inputs*>(work + work_floats);
    const int first = i / parts * batch, rows = std::min(batch, a.rows - first);
    if (previous < 0 || previous / parts != i / parts) stage(a, first, rows, work, staged);
    const int64_t part = i % parts;
    const int from = panels * part / parts, to = panels * (part + 1) / parts;
    const Rows y = reader ? Rows{work + outputs_at, (to - from) * kPanel}
                          : a.y.from_row(first).from_column(from * kPanel);
    const WorkItem<Inputs> item{
        .x = staged, .y = y, .rows = rows, .first_panel = from, .panels = to - from, .sums = work};
    const auto multiply = [&](const Linear& product) {
      std::fill_n(work, item.panels * rows * kPanel, 0.0f);
      compute(product, item);
    };
    // Another core has probably read these lines, and must give them up before they are written.
    for (int r = 0; r < rows && !reader; ++r) {
      for (int c = 0; c < item.panels * kPanel; c += kLine / 4) __builtin_prefetch(y[r] + c, 1);
    }
    multiply(a);
    if (a.gate.data) multiply(a.gating());
    for (int panel = from; panel < to && reader; ++panel) {
      reader->read(thread, first, rows, panel, y.from_column((panel - from) * kPanel));
    }
  };
  parallel_for(threads, batches * parts, run_item, batches == 1 ? workspace.upcoming : Upcoming{});
}

}  // namespace pf::cpu::PF_ISA
