// What the linear kernels for float and for 8-bit weights share. A panel is 64 columns of weights,
// and a block is some rows of a panel.
#pragma once

#include <algorithm>

#include "cpu/thread_pool.h"
#include "cpu/tile.h"
#include "cpu/vector_kernels.h"

namespace pf::cpu::PF_ISA {

// Prefetches the next block evenly while the tiles work through this one.
struct Prefetcher {
  const char* next;
  int64_t step;

  template <int kLines>
  void fetch() {
    prefetch(next);
    if (step > kLine) {
      PF_UNROLL
      for (int line = 1; line < kLines; ++line) prefetch(next + line * kLine);
    }
    next += step;
  }
};

// One thread's piece of a product: some rows times some neighbouring panels.
template <class Inputs>
struct WorkItem {
  const Inputs* x;  // [blocks, rows]
  Rows y;
  int rows;
  int first_panel, panels;
  float* sums;  // [panels, rows, kPanel], zeroed, followed by Plan::scratch_floats more.
};

// Applies the epilogue and writes an item's outputs. read(sums, column) loads one vector of a row's
// sums. `a` and `item` are passed by value, so the compiler knows that no store changes them.
template <class Inputs, class Read>
inline void finish(const Linear a, const WorkItem<Inputs> item, Read read) {
  const float* sums = item.sums;
  const auto finish_panel = [&](int first, int columns) __attribute__((always_inline)) {
    for (int r = 0; r < item.rows; ++r, sums += kPanel) {
      for (int c = 0; c < columns; c += kLanes) {
        const int left = columns - c;
        Vec v = read(sums, c) * a.scale;
        if (a.bias) v += load_first(a.bias + first + c, left);
        v = activate(a.activation, v);
        if (a.cap > 0) v = soft_cap(v, a.cap);
        float* to = item.y[r] + first + c;
        if (a.combine == Combine::kAdd) v += load_first(to, left);
        if (a.combine == Combine::kMultiply) v *= load_first(to, left);
        store_first(to, v, left);
      }
    }
  };
  for (int panel = item.first_panel; panel < item.first_panel + item.panels; ++panel) {
    // With a constant width, a whole panel's loads and stores need no checks.
    const int first = panel * kPanel, left = a.weight.out - first;
    left >= kPanel ? finish_panel(first, kPanel) : finish_panel(first, left);
  }
}

struct Plan {
  int panels_per_item;  // An item gets about this many panels, to read side by side.
  int scratch_floats = 0;
};

// Stages the rows: normalises them and cuts them into Inputs, each the part of a row that is
// multiplied by one block. Then calls compute(item) on the pool, to cover all rows and panels.
template <class Inputs, class Compute>
void for_each_work_item(const Linear& a, const Workspace& workspace, Plan plan, Compute compute) {
  const int side_by_side = plan.panels_per_item;
  // Staged inputs are reread for every panel, so they should stay in the L2 cache.
  constexpr int64_t kStagedBytes = 256 << 10;
  constexpr int kFewestRows = 48, kMostRows = 192, kWholeTiles = 12;
  const Matrix& w = a.weight;
  const int64_t row_bytes = ceil_div(w.in, Inputs::kSize) * sizeof(Inputs);
  const int most_rows = std::clamp<int64_t>(kStagedBytes / row_bytes, kFewestRows, kMostRows);
  const int batch =
      std::min(a.rows, round_up(ceil_div(a.rows, ceil_div(a.rows, most_rows)), kWholeTiles));
  const int threads = workspace.threads_for(int64_t{w.in} * w.out * std::min(a.rows, 6));
  const int panels = ceil_div(w.out, kPanel);
  const int rounds = std::max(1, ceil_div(panels - side_by_side, threads * side_by_side));
  const int items = side_by_side == 1 ? panels : std::min(panels, rounds * threads);
  const int widest = ceil_div(panels, items);
  // A thread's scratch holds a normalised row during staging, and later an item's sums.
  const int64_t per_thread =
      std::max(widest * batch * kPanel + plan.scratch_floats, round_up(w.in, kPanel));
  auto* work =
      reinterpret_cast<float*>(workspace.scratch(4 * threads * per_thread + batch * row_bytes));
  auto* staged = reinterpret_cast<Inputs*>(work + threads * per_thread);

  for (int first = 0; first < a.rows; first += batch) {
    const int rows = std::min(batch, a.rows - first);
    const int staging_threads = std::min(threads, workspace.threads_for(int64_t{rows} * w.in));
    parallel_for(staging_threads, rows, [&](int row, int thread) {
      float* x = a.x[first + row];
      if (a.norm.kind != NormKind::kNone) {
        float* normalised = work + thread * per_thread;
        normalize({.x = {x}, .y = {normalised}, .rows = 1, .width = w.in, .norm = a.norm},
                  {.threads = 1, .scratch = {}});
        x = normalised;
      }
      for (int k = 0; k < w.in; k += Inputs::kSize) {
        staged[int64_t{k / Inputs::kSize} * rows + row].set(x + k,
                                                            std::min(w.in - k, Inputs::kSize));
      }
    });
    parallel_for(threads, items, [&](int i, int thread) {
      const int from = int64_t{panels} * i / items, to = int64_t{panels} * (i + 1) / items;
      const WorkItem<Inputs> item{.x = staged,
                                  .y = a.y.from_row(first),
                                  .rows = rows,
                                  .first_panel = from,
                                  .panels = to - from,
                                  .sums = work + thread * per_thread};
      std::fill_n(item.sums, item.panels * rows * kPanel, 0.0f);
      compute(item);
    });
  }
}

void linear_int8(const Linear& a, const Workspace& workspace);

}  // namespace pf::cpu::PF_ISA
