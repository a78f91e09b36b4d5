// What the linear kernels for float and for 8-bit weights share.
#pragma once

#include <algorithm>

#include "cpu/thread_pool.h"
#include "cpu/vec.h"
#include "cpu/vector_kernels.h"

namespace pf::cpu::PF_ISA {

constexpr int kLine = 64;

// The widest tile whose sums fit in three quarters of the registers.
constexpr int tile_vectors(int rows) {
  int vectors = kPanel / kLanes;
  while (rows * vectors > kRegisters * 3 / 4) vectors /= 2;
  return vectors;
}

// Tiles of nearly equal height: a last tile of one row would cost almost as much as a full one.
struct Tiling {
  int tiles, height, taller;

  Tiling(int rows, int tallest)
      : tiles(ceil_div(rows, tallest)), height(rows / tiles), taller(rows % tiles) {}
  int rows(int tile) const { return height + (tile < taller); }
  int passes() const { return tiles * kPanel / (tile_vectors(rows(0)) * kLanes); }
};

inline void prefetch(const void* line) { __builtin_prefetch(line, 0, 2); }

// Prefetches the next block evenly while the tiles work through this one.
struct Ahead {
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

// Some rows times some neighbouring panels.
template <class Inputs>
struct Share {
  const Inputs* x;  // [blocks, rows]
  Rows y;
  int rows;
  int first_panel, panels;
  float* sums;  // [panels, rows, kPanel], zeroed; the kernel's spare floats follow.
};

// Writes a share's outputs. read(sums, column) gives the vector of a row's sums from there on. The
// arguments are copies, which a store cannot alias.
template <class Inputs, class Read>
inline void finish(const Linear a, const Share<Inputs> share, Read read) {
  const float* sums = share.sums;
  const auto finish_panel = [&](int first, int columns) __attribute__((always_inline)) {
    for (int r = 0; r < share.rows; ++r, sums += kPanel) {
      for (int c = 0; c < columns; c += kLanes) {
        const int left = columns - c;
        Vec v = read(sums, c) * a.scale;
        if (a.bias) v += load_first(a.bias + first + c, left);
        v = activate(a.activation, v);
        if (a.cap > 0) v = soft_cap(v, a.cap);
        float* to = share.y[r] + first + c;
        if (a.combine == Combine::kAdd) v += load_first(to, left);
        if (a.combine == Combine::kMultiply) v *= load_first(to, left);
        store_first(to, v, left);
      }
    }
  };
  for (int panel = share.first_panel; panel < share.first_panel + share.panels; ++panel) {
    // With a constant width, a whole panel's loads and stores need no checks.
    const int first = panel * kPanel, left = a.weight.out - first;
    left >= kPanel ? finish_panel(first, kPanel) : finish_panel(first, left);
  }
}

// Normalises the rows and cuts them into Inputs, each the part of one row that meets one block of
// weights. Then calls compute(share) until all rows have met all panels, about `side_by_side` at a
// time.
template <class Inputs, class Compute>
void share_out(const Linear& a, const Workspace& workspace, int side_by_side, int spare,
               Compute compute) {
  // Staged inputs are reread for every panel, so they should stay in the L2 cache.
  constexpr int64_t kStagedBytes = 256 << 10;
  constexpr int kFewestRows = 48, kMostRows = 192, kWholeTiles = 12;
  const Matrix& w = a.weight;
  const int64_t row_bytes = ceil_div(w.in, Inputs::kSize) * sizeof(Inputs);
  const int most = std::clamp<int64_t>(kStagedBytes / row_bytes, kFewestRows, kMostRows);
  const int batch =
      std::min(a.rows, round_up(ceil_div(a.rows, ceil_div(a.rows, most)), kWholeTiles));
  const int threads = workspace.threads_for(int64_t{w.in} * w.out * std::min(a.rows, 6));
  const int panels = ceil_div(w.out, kPanel);
  const int rounds = std::max(1, ceil_div(panels - side_by_side, threads * side_by_side));
  const int items = side_by_side == 1 ? panels : std::min(panels, rounds * threads);
  const int span = ceil_div(panels, items);
  // A thread's memory holds a normalised row, and later a share's sums.
  const int64_t per_thread = std::max(span * batch * kPanel + spare, round_up(w.in, kPanel));
  auto* work =
      reinterpret_cast<float*>(workspace.scratch(4 * threads * per_thread + batch * row_bytes));
  auto* staged = reinterpret_cast<Inputs*>(work + threads * per_thread);

  for (int first = 0; first < a.rows; first += batch) {
    const int rows = std::min(batch, a.rows - first);
    const int stagers = std::min(threads, workspace.threads_for(int64_t{rows} * w.in));
    parallel_for(stagers, rows, [&](int row, int thread) {
      float* x = a.x[first + row];
      if (a.norm.kind != NormKind::kNone) {
        float* normal = work + thread * per_thread;
        normalize({{x}, {normal}, 1, w.in, a.norm}, {1, {}});
        x = normal;
      }
      for (int k = 0; k < w.in; k += Inputs::kSize) {
        staged[int64_t{k / Inputs::kSize} * rows + row].set(x + k,
                                                            std::min(w.in - k, Inputs::kSize));
      }
    });
    parallel_for(threads, items, [&](int item, int thread) {
      const int from = int64_t{panels} * item / items, to = int64_t{panels} * (item + 1) / items;
      const Share<Inputs> share{staged,    {a.y[first], a.y.stride},  rows, from,
                                to - from, work + thread * per_thread};
      std::fill_n(share.sums, share.panels * rows * kPanel, 0.0f);
      compute(share);
    });
  }
}

void linear_int8(const Linear& a, const Workspace& workspace);

}  // namespace pf::cpu::PF_ISA
