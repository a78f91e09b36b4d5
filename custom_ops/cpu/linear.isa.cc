// The linear kernel. A thread takes one panel of 64 columns and walks down it in blocks that fit
// the L1 cache. All rows of the batch are multiplied by a block while it is there, and meanwhile
// the next block is prefetched, so weights cross the memory bus once.
//
// Each output is one chain of multiply-adds in the order of the inputs. Tiles, blocks and threads
// only decide where partial sums are kept, which is why a row's bits do not depend on its batch.
#include "cpu/linear.h"

#include <algorithm>
#include <type_traits>

#include "cpu/machine.h"

namespace pf::cpu::PF_ISA {
namespace {

constexpr int kTileRows = kFloatTileRows;

// Weight rows per block: 16 KB as float32, half of the smallest L1 cache.
constexpr int kDepth = 64;

// Zen 3 reads a lone row's weights about an eighth faster in short turns of 4 KB over all streams,
// and in float32 when it is left to prefetch them itself. With more rows it loses by both.
bool takes_short_turns(int rows) { return rows == 1 && kLanes == 8 && amd_family() == kZen3Or4; }
constexpr int kShortTurn = 8;

// How many packed panels to read side by side when there is only one tile of rows, which is bound
// by memory. Zen 3 is faster with several; Zen 5 with AVX2 or AVX-512 takes a tenth less with one.
int packed_panels(int rows, int element_bytes) {
  if (takes_short_turns(rows)) return 4096 / (kShortTurn * kPanel * element_bytes);
  return kLanes >= 8 && amd_family() == kZen5 ? 1 : 2;
}

// A plain matrix is contiguous along its rows, so wide, shallow blocks give the longest runs.
constexpr int kPlainPanels = 8, kPlainDepth = 8;

// Whether a 16-bit block that several tiles read is widened once, into the L1 cache. On Zen 5 that
// gains a sixth with AVX-512, and loses up to as much with AVX2. Zen 4 widens in idle pipes.
bool widens_once() { return kLanes == 16 && amd_family() != kZen3Or4; }

struct Inputs {
  static constexpr int kSize = kDepth;
  float values[kSize];

  void set(const float* x, int count) { std::copy_n(x, count, values); }
};

// Loads two vectors of weights. bfloat16 widens fastest as the even columns and then the odd ones;
// `in_order` undoes that once the sums are complete.
template <class T>
inline void load_pair(const T* from, Vec* pair) {
  if constexpr (std::is_same_v<T, BFloat>) {
    Bits both;
    std::memcpy(&both, from, sizeof both);
    pair[0] = bit_cast<Vec>(both << 16);
    pair[1] = bit_cast<Vec>(both & 0xffff0000);
  } else {
    pair[0] = load(from);
    pair[1] = load(from + kLanes);
  }
}

template <class T>
inline Vec in_order(const float* sums, int column) {
  if constexpr (!std::is_same_v<T, BFloat>) return load(sums + column);
  const float* pair = sums + column / (2 * kLanes) * 2 * kLanes;
  const Vec even = load(pair), odd = load(pair + kLanes);
  if (pair == sums + column)
    return shuffle(even, odd, [](uint32_t i) { return i % 2 * kLanes + i / 2; });
  return shuffle(even, odd, [](uint32_t i) { return i % 2 * kLanes + (kLanes + i) / 2; });
}

// sums[kRows][kVectors * kLanes] += x[kRows][depth] @ weights[depth][kVectors * kLanes].
// Inlined, and with no path for a depth of 0: otherwise g++ passes the sums through the stack.
template <int kRows, int kVectors, class T, class Fetch>
__attribute__((always_inline)) inline void multiply_tile(const float* x, const T* weights,
                                                         int64_t stride, int depth, float* sums,
                                                         Fetch fetch) {
  if (depth < 1) __builtin_unreachable();
  Vec total[kRows][kVectors];
  PF_UNROLL
  for (int r = 0; r < kRows; ++r) {
    PF_UNROLL
    for (int v = 0; v < kVectors; ++v) total[r][v] = load(sums + r * kPanel + v * kLanes);
  }
#pragma GCC unroll 2
  for (int k = 0; k < depth; ++k, ++x, weights += stride) {
    fetch();
    PF_UNROLL
    for (int v = 0; v < kVectors; v += 2) {
      Vec pair[2];
      load_pair(weights + v * kLanes, pair);
      PF_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vec input = splat(x[r * kDepth]);
        total[r][v] = multiply_add(input, pair[0], total[r][v]);
        total[r][v + 1] = multiply_add(input, pair[1], total[r][v + 1]);
      }
    }
  }
  PF_UNROLL
  for (int r = 0; r < kRows; ++r) {
    PF_UNROLL
    for (int v = 0; v < kVectors; ++v) store(sums + r * kPanel + v * kLanes, total[r][v]);
  }
}

// `depth` consecutive weight rows of one panel.
template <class T>
struct Block {
  const T* data;
  int64_t stride;
  int depth;
};

// Multiplies up to kRows rows by the whole width of a block. With kDense, the block is contiguous
// and the next one is prefetched in address order; otherwise it is prefetched strip by strip.
template <bool kDense, int kRows = kTileRows, class T>
void multiply_rows(int rows, const float* x, Block<T> block, float* sums, Prefetcher& ahead) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_rows<kDense, kRows - 1>(rows, x, block, sums, ahead);
  }
  constexpr int kVectors = tile_vectors(kRows);
  Prefetcher own = ahead;
  for (int c = 0; c < kPanel; c += kVectors * kLanes) {
    if (!kDense) own.next = ahead.next + c * sizeof(T);
    multiply_tile<kRows, kVectors>(
        x, block.data + c, kDense ? kPanel : block.stride, block.depth, sums + c,
        [&] { own.fetch<ceil_div(kVectors * kLanes * sizeof(T), kLine)>(); });
  }
  ahead = own;
}

// Makes a contiguous float32 copy of a block's first `columns`, padded with zeros.
template <class T>
Block<float> widen_block(Block<T> block, int columns, float* to) {
  T padded[kPanel] = {};
  for (int k = 0; k < block.depth; ++k) {
    const T* row = block.data + k * block.stride;
    if (columns < kPanel) row = static_cast<T*>(std::memcpy(padded, row, columns * sizeof(T)));
    PF_UNROLL
    for (int column = 0; column < kPanel; column += 2 * kLanes) {
      Vec pair[2];
      load_pair(row + column, pair);
      store(to + k * kPanel + column, pair[0]);
      store(to + k * kPanel + column + kLanes, pair[1]);
    }
  }
  return {to, kPanel, block.depth};
}

template <class T>
void multiply_packed(const Matrix& w, const WorkItem<Inputs>& item) {
  const Tiling tiling(item.rows, kTileRows);
  const int step = ceil_div(kPanel * sizeof(T), tiling.passes());
  const T* weights = static_cast<const T*>(w.data) + item.first_panel * w.panel_stride();
  const bool widens = sizeof(T) < sizeof(float) && tiling.tiles > 1 && widens_once();
  const Inputs* x = item.x;
  for (int k = 0; k < w.in; k += kDepth, weights += kDepth * kPanel) {
    const auto multiply_tiles = [&](auto block) {
      Prefetcher ahead{reinterpret_cast<const char*>(weights + kDepth * kPanel), step};
      float* sums = item.sums;
      for (int tile = 0; tile < tiling.tiles; ++tile) {
        const int rows = tiling.rows(tile);
        multiply_rows<true>(rows, x->values, block, sums, ahead);
        x += rows;
        sums += rows * kPanel;
      }
    };
    const Block<T> block{weights, kPanel, std::min(kDepth, w.in - k)};
    if (widens) {
      multiply_tiles(widen_block(block, kPanel, item.sums + item.rows * kPanel));
    } else {
      multiply_tiles(block);
    }
  }
}

// Multiplies one tile of rows by several packed panels, taking kTurn weight rows of each in turn.
// Meanwhile the next turn is prefetched, cycling through the panels.
template <class T, int kRows = kTileRows, int kTurn = kDepth / 2, bool kPrefetches = true>
void multiply_streams(const Matrix& w, const WorkItem<Inputs>& item) {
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
        float* sums = item.sums + p * kRows * kPanel + c;
        multiply_tile<kRows, kVectors>(x, weights + c, kPanel, depth, sums, fetch);
      }
    }
  }
}

template <class T>
void multiply_plain(const Matrix& w, const WorkItem<Inputs>& item) {
  const Tiling tiling(item.rows, kTileRows);
  const int depth = tiling.tiles == 1 ? kPlainDepth : kDepth;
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
void compute(const Linear& a, const WorkItem<Inputs>& item) {
  if (!a.weight.packed) {
    multiply_plain<T>(a.weight, item);
  } else if (item.panels > 1 && takes_short_turns(a.rows)) {
    multiply_streams<T, 1, kShortTurn, sizeof(T) < sizeof(float)>(a.weight, item);
  } else if (item.panels > 1) {
    multiply_streams<T>(a.weight, item);
  } else {
    multiply_packed<T>(a.weight, item);
  }
  finish(a, item, [](const float* sums, int column) { return in_order<T>(sums, column); });
}

}  // namespace

void linear(const Linear& a, const Workspace& workspace) {
  const Matrix& w = a.weight;
  if (w.is_quantised()) return linear_quantised(a, workspace);
  with_type(w.dtype, [&](auto type) {
    const int streams = w.packed ? packed_panels(a.rows, sizeof type) : kPlainPanels;
    const int panels = a.rows > kTileRows ? 1 : streams;
    for_each_work_item<Inputs>(
        a, workspace, {.panels_per_item = panels, .scratch_floats = kDepth * kPanel},
        [](const Linear& product, const auto& item) { compute<decltype(type)>(product, item); });
  });
}

}  // namespace pf::cpu::PF_ISA
