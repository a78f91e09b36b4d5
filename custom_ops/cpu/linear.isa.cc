// The linear kernel. A thread takes one panel of 64 columns and walks down it in blocks that fit
// the L1 cache. All rows of the batch are multiplied by a block while it is there, and meanwhile
// the next block is prefetched, so weights cross the memory bus once.
//
// Each output is one chain of multiply-adds in the order of the inputs. Tiles, blocks and threads
// only decide where partial sums are kept, which is why a row's bits do not depend on its batch.
#include "cpu/linear.h"

#include <algorithm>
#include <type_traits>

#include "cpu/float_weights.h"
#include "cpu/machine.h"

namespace pf::cpu::PF_ISA {
namespace {

constexpr int kTileRows = kFloatTileRows;

// Zen 3 reads a lone row's weights about an eighth faster in short turns of 4 KB over all streams,
// and in float32 when it is left to prefetch them itself. With more rows it loses by both.
bool takes_short_turns(int rows) { return rows == 1 && kLanes == 8 && amd_family() == kZen3Or4; }
constexpr int kShortTurn = 8, kTurnRows = 32;

// How many packed panels to read side by side when there is only one tile of rows, which is bound
// by memory. Zen 3 is faster with several; Zen 5 with AVX2 or AVX-512 takes a tenth less with one.
int packed_panels(int rows, int element_bytes) {
  if (takes_short_turns(rows)) return 4096 / (kShortTurn * kPanel * element_bytes);
  return kLanes >= 8 && amd_family() == kZen5 ? 1 : 2;
}

// A plain matrix is contiguous along its rows, so wide, shallow blocks give the longest runs.
constexpr int kPlainPanels = 8, kPlainDepth = 8;

// Whether a 16-bit block that several tiles read is widened once, into the L1 cache. AMD's cores
// widen in pipes that are otherwise idle, and with AVX2 the copy costs more than it saves.
bool widens_once() { return kLanes == 16 && amd_family() == 0; }

// Zen 5 streams a tenth faster from its L3 cache when the lines are sent all the way.
bool prefetches_into_l1() { return amd_family() == kZen5; }

// The weight rows of a block that several tiles read. It must stay in the L1 cache.
int block_depth(int element_bytes) {
  const int bytes = amd_family() == kZen5 ? 32 << 10 : 16 << 10;
  return std::min(kDepth, bytes / (kPanel * element_bytes));
}

template <class T>
using Item = WorkItem<typename FloatWeights<T>::Inputs>;

// `depth` consecutive weight rows of one panel.
template <class T>
struct Block {
  const T* data;
  int64_t stride;
  int depth;
};

// sums[kRows] += x[kRows][depth] @ block, in the kVectors vectors from `column` on. fetch() is
// called for each weight row.
// Inlined, and with no path for a depth of 0: otherwise g++ passes the sums through the stack.
template <int kRows, int kVectors, class T, class Fetch>
__attribute__((always_inline)) inline void multiply_tile(const float* x, Block<T> block, int column,
                                                         float* sums, Fetch fetch) {
  using Weights = FloatWeights<T>;
  constexpr int kHeld = std::min(kVectors, kRegisters / 8);  // Weights in registers at one time.
  if (block.depth < 1) __builtin_unreachable();
  sums += column;
  Vec total[kRows][kVectors];
  PF_UNROLL
  for (int r = 0; r < kRows; ++r) {
    PF_UNROLL
    for (int v = 0; v < kVectors; ++v) total[r][v] = load(sums + r * kPanel + v * kLanes);
  }
  const T* weights = block.data;
#pragma GCC unroll 2
  for (int k = 0; k < block.depth; ++k, ++x, weights += block.stride) {
    fetch();
    PF_UNROLL
    for (int first = 0; first < kVectors; first += kHeld) {
      Vec held[kHeld];
      PF_UNROLL
      for (int v = 0; v < kHeld; v += 2) {
        Weights::load(weights, column + (first + v) * kLanes, held + v);
      }
      PF_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vec input = splat(x[r * kDepth]);
        PF_UNROLL
        for (int v = 0; v < kHeld; ++v) {
          total[r][first + v] = Weights::multiply_add(input, held[v], total[r][first + v]);
        }
      }
    }
  }
  PF_UNROLL
  for (int r = 0; r < kRows; ++r) {
    PF_UNROLL
    for (int v = 0; v < kVectors; ++v) store(sums + r * kPanel + v * kLanes, total[r][v]);
  }
}

// Multiplies up to kRows rows by the whole width of a block. With kDense, the block is contiguous
// and later ones are prefetched in address order; otherwise the next is prefetched strip by strip.
template <bool kDense, int kRows = kTileRows, class T>
void multiply_rows(int rows, const float* x, Block<T> block, float* sums, Prefetcher& ahead) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_rows<kDense, kRows - 1>(rows, x, block, sums, ahead);
  }
  constexpr int kVectors = tile_vectors(kRows);
  if (kDense) block.stride = kPanel;
  Prefetcher own = ahead;
  for (int c = 0; c < kPanel; c += kVectors * kLanes) {
    if (!kDense) own.next = ahead.next + c * sizeof(T);
    // The choice is made here, because g++ spills the sums of a loop that has a branch.
    constexpr int kLines = ceil_div(kVectors * kLanes * sizeof(T), kLine);
    if (kDense && kLanes == 16 && own.step > kLine && prefetches_into_l1()) {
      multiply_tile<kRows, kVectors>(x, block, c, sums, [&] { own.fetch<kLines, true>(); });
    } else if (kLines > 1 && (!kDense || own.step > kLine)) {
      multiply_tile<kRows, kVectors>(x, block, c, sums, [&] { own.fetch<kLines>(); });
    } else {
      multiply_tile<kRows, kVectors>(x, block, c, sums, [&] { own.fetch<1>(); });
    }
  }
  ahead = own;
}

// Makes a contiguous, widened copy of a block's first `columns`, padded with zeros.
template <class T>
auto widen_block(Block<T> block, int columns, float* to) {
  T padded[kPanel] = {};
  for (int k = 0; k < block.depth; ++k) {
    const T* row = block.data + k * block.stride;
    if (columns < kPanel) row = static_cast<T*>(std::memcpy(padded, row, columns * sizeof(T)));
    PF_UNROLL
    for (int column = 0; column < kPanel; column += 2 * kLanes) {
      Vec two[2];
      FloatWeights<T>::load(row, column, two);
      store(to + k * kPanel + column, two[0]);
      store(to + k * kPanel + column + kLanes, two[1]);
    }
  }
  using Widened = typename FloatWeights<T>::Widened;
  return Block<Widened>{reinterpret_cast<const Widened*>(to), kPanel, block.depth};
}

template <class T>
void multiply_packed(const Matrix& w, const Item<T>& item) {
  using Widened = typename FloatWeights<T>::Widened;
  const Tiling tiling(item.rows, kTileRows);
  const int step = ceil_div(kPanel * sizeof(T), tiling.passes());
  const T* weights = static_cast<const T*>(w.data) + item.first_panel * w.panel_stride();
  const bool widens = !std::is_same_v<T, Widened> && tiling.tiles > 2 && widens_once();
  const bool one_pass = tiling.passes() == 1;
  const int depth = one_pass ? kDepth : block_depth(widens ? sizeof(Widened) : sizeof(T));
  // The first pass walks down the whole block while it prefetches only its share of one, so several
  // passes must be a whole block ahead. With narrow vectors even a lone tile takes several.
  const int distance = kPrefetchDistance + (one_pass ? 0 : depth * kPanel * sizeof(T));
  for (int k = 0; k < w.in; k += depth, weights += depth * kPanel) {
    const auto multiply_tiles = [&](auto block) {
      Prefetcher ahead{reinterpret_cast<const char*>(weights) + distance, step};
      const float* x = item.x[int64_t{k / kDepth} * item.rows].values + k % kDepth;
      float* sums = item.sums;
      for (int tile = 0; tile < tiling.tiles; ++tile) {
        const int rows = tiling.rows(tile);
        multiply_rows<true>(rows, x, block, sums, ahead);
        x += rows * kDepth;
        sums += rows * kPanel;
      }
    };
    const Block<T> block{weights, kPanel, std::min(depth, w.in - k)};
    if (widens) {
      multiply_tiles(widen_block(block, kPanel, item.sums + item.rows * kPanel));
    } else {
      multiply_tiles(block);
    }
  }
}

// Multiplies one tile of rows by several packed panels, taking kTurn weight rows of each in turn.
// Meanwhile the next turn is prefetched, cycling through the panels.
template <class T, int kRows = kTileRows, int kTurn = kTurnRows, bool kPrefetches = true>
void multiply_streams(const Matrix& w, const Item<T>& item) {
  if constexpr (kRows > 1) {
    if (item.rows < kRows) return multiply_streams<T, kRows - 1>(w, item);
  }
  constexpr int kVectors = tile_vectors(kRows);
  constexpr int kStrip = kVectors * kLanes * sizeof(T);
  const T* first = static_cast<const T*>(w.data) + item.first_panel * w.panel_stride();
  const int64_t gap = w.panel_stride() * sizeof(T), end = item.panels * gap;
  int64_t ahead = kTurn * kPanel * sizeof(T);
  const auto fetch = [&] {
    if (!kPrefetches) return;
    for (int at = 0; at < kStrip; at += kLine) {
      prefetch(reinterpret_cast<const char*>(first) + ahead + at);
    }
    ahead += ahead + gap < end ? gap : gap - end + kStrip;
  };
  for (int k = 0; k < w.in; k += kTurn) {
    const float* x = item.x[int64_t{k / kDepth} * kRows].values + k % kDepth;
    const int depth = std::min(kTurn, w.in - k);
    for (int p = 0; p < item.panels; ++p) {
      const T* weights = first + p * w.panel_stride() + int64_t{k} * kPanel;
      for (int c = 0; c < kPanel; c += kVectors * kLanes) {
        float* sums = item.sums + p * kRows * kPanel;
        multiply_tile<kRows, kVectors>(x, Block<T>{weights, kPanel, depth}, c, sums, fetch);
      }
    }
  }
}

template <class T>
void multiply_plain(const Matrix& w, const Item<T>& item) {
  const Tiling tiling(item.rows, kTileRows);
  const int depth = tiling.tiles == 1 ? kPlainDepth : block_depth(sizeof(float));
  const int64_t row_bytes = w.row_stride() * sizeof(T);
  float* scratch = item.sums + item.panels * item.rows * kPanel;
  for (int k = 0; k < w.in; k += depth) {
    float* sums = item.sums;
    for (int panel = item.first_panel; panel < item.first_panel + item.panels; ++panel) {
      const Block<T> block{static_cast<const T*>(w.data) + w.offset(k, panel * kPanel),
                           w.row_stride(), std::min(depth, w.in - k)};
      const char* next = reinterpret_cast<const char*>(block.data) + depth * row_bytes;
      const float* x = item.x[int64_t{k / kDepth} * item.rows].values + k % kDepth;
      const int columns = std::min(kPanel, w.out - panel * kPanel);
      if (tiling.tiles == 1 && columns == kPanel) {
        Prefetcher ahead{next, row_bytes};
        multiply_rows<false>(item.rows, x, block, sums, ahead);
        sums += item.rows * kPanel;
        continue;
      }
      // A plain matrix's rows share cache sets, so a block that is used twice is copied.
      const Block<float> wide = widen_block(block, columns, scratch);
      for (int tile = 0; tile < tiling.tiles; ++tile) {
        const int rows = tiling.rows(tile);
        Prefetcher ahead{next, row_bytes};
        multiply_rows<false>(rows, x, wide, sums, ahead);
        x += rows * kDepth;
        sums += rows * kPanel;
      }
    }
  }
}

template <class T>
void compute(const Linear& a, const Matrix& w, const Item<T>& item) {
  if (!w.packed) {
    if constexpr (std::is_same_v<typename FloatWeights<T>::Widened, float>)
      multiply_plain<T>(w, item);
  } else if (item.panels > 1 && takes_short_turns(a.rows)) {
    multiply_streams<T, 1, kShortTurn, !std::is_same_v<T, float>>(w, item);
  } else if (item.panels > 1) {
    multiply_streams<T>(w, item);
  } else {
    multiply_packed<T>(w, item);
  }
  finish(a, item, [](const float* sums, int column) { return in_order<T>(sums, column); });
}

template <class T>
void multiply(const Linear& a, const Workspace& workspace) {
  using Inputs = typename FloatWeights<T>::Inputs;
  const int streams = a.weight.packed ? packed_panels(a.rows, sizeof(T)) : kPlainPanels;
  const int panels = a.rows > kTileRows ? 1 : streams;
  for_each_work_item<Inputs>(a, workspace,
                             {.panels_per_item = panels, .scratch_floats = kDepth * kPanel},
                             [](const Linear& product, const Item<T>& item) {
                               Matrix w = product.weight;
                               w.in /= Inputs::kSize / kDepth;  // See TwoRows.
                               compute<T>(product, w, item);
                             });
}

}  // namespace

void linear(const Linear& a, const Workspace& workspace) {
  const Matrix& w = a.weight;
  if (w.is_quantised()) return workspace.linear_quantised(a, workspace);
#ifdef PF_BFLOAT16_PRODUCTS
  if (w.rounds_inputs && workspace.bfloat16_products && w.in % 2 == 0) {
    return multiply<TwoRows>(a, workspace);
  }
#endif
  with_type(w.dtype, [&](auto type) { multiply<decltype(type)>(a, workspace); });
}

}  // namespace pf::cpu::PF_ISA
