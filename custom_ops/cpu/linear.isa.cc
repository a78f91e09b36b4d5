// The linear kernel. A thread takes one panel of 64 columns and walks down it in blocks that fit
// the L1 cache. Every row of the batch meets a block while it is there, and meanwhile the next
// block is prefetched, so weights cross the memory bus once.
//
// Each output is one chain of multiply-adds in the order of the inputs. Tiles, blocks and threads
// only decide where that chain waits, which is why a row's bits do not depend on its batch.
#include "cpu/linear.h"

#include <algorithm>
#include <type_traits>

#include "cpu/thread_pool.h"

namespace pf::cpu::PF_ISA {
namespace {

// Six rows of four AVX-512 or two AVX2 vectors leave just enough registers for the operands.
constexpr int kTileRows = 6;

// Weight rows per block: 16 KB as float32, half of the smallest L1 cache.
constexpr int kDepth = 64;

// From this many rows on, widening a block once beats widening it in every tile.
constexpr int kWidenFromRows = 4 * kTileRows;

// Staged inputs are reread for every panel, so they must stay in the L2 cache.
constexpr int64_t kStagedBytes = 512 << 10;
constexpr int kMaxStagedRows = 32 * kTileRows;

// The widest tile whose sums fit in three quarters of the registers.
constexpr int tile_vectors(int rows) {
  int vectors = kPanel / kLanes;
  while (rows * vectors > kRegisters * 3 / 4) vectors /= 2;
  return vectors;
}

// Two vectors of weights. bfloat16 widens fastest as the even columns and then the odd ones;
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

// Rows of a panel.
template <class T>
struct Block {
  const T* data;
  int64_t stride;
  int depth;
};

// The part of the next block that no tile has asked for yet.
struct Rest {
  const char* data;
  int64_t stride;
  int rows_left, rows_per_pass;
};

// sums[kRows][kVectors * kLanes] += x[kRows][depth] @ block, prefetching kLines per weight row.
template <int kRows, int kVectors, int kLines, class T>
inline void multiply_tile(Rows x, Block<T> block, float* sums, Rest& ahead) {
  Vec total[kRows][kVectors];
  PF_UNROLL
  for (int r = 0; r < kRows; ++r) {
    PF_UNROLL
    for (int v = 0; v < kVectors; ++v) total[r][v] = load(sums + r * kPanel + v * kLanes);
  }
  const auto add_row = [&](int k) __attribute__((always_inline)) {
    Vec weights[kVectors];
    PF_UNROLL
    for (int v = 0; v < kVectors; v += 2) {
      load_pair(block.data + k * block.stride + v * kLanes, weights + v);
    }
    PF_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec input = splat(x[r][k]);
      PF_UNROLL
      for (int v = 0; v < kVectors; ++v) total[r][v] = multiply_add(input, weights[v], total[r][v]);
    }
  };
  const int fetching = std::min({ahead.rows_left, ahead.rows_per_pass, block.depth});
  const char* next = ahead.data;
  const int64_t next_stride = ahead.stride;
  int k = 0;
  for (; k < fetching; ++k, next += next_stride) {
    PF_UNROLL
    for (int line = 0; line < kLines; ++line) __builtin_prefetch(next + line * kLine, 0, 2);
    add_row(k);
  }
  for (; k < block.depth; ++k) add_row(k);
  ahead.data = next;
  ahead.rows_left -= fetching;
  PF_UNROLL
  for (int r = 0; r < kRows; ++r) {
    PF_UNROLL
    for (int v = 0; v < kVectors; ++v) store(sums + r * kPanel + v * kLanes, total[r][v]);
  }
}

// Up to kRows rows times the whole width of a block.
template <int kLines, int kRows = kTileRows, class T>
void multiply_rows(int rows, Rows x, Block<T> block, float* sums, Rest& ahead) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_rows<kLines, kRows - 1>(rows, x, block, sums, ahead);
  }
  constexpr int kVectors = tile_vectors(kRows);
  for (int column = 0; column < kPanel; column += kVectors * kLanes) {
    multiply_tile<kRows, kVectors, kLines>(
        x, Block<T>{block.data + column, block.stride, block.depth}, sums + column, ahead);
  }
}

template <int kLines, class T>
void multiply_block(int rows, Rows x, Block<T> block, float* sums, Rest ahead) {
  // Tiles of nearly equal height: a last tile of one row would cost almost as much as a full one.
  const int tiles = ceil_div(rows, kTileRows);
  const int passes = tiles * kPanel / (tile_vectors(ceil_div(rows, tiles)) * kLanes);
  ahead.rows_per_pass = ceil_div(ahead.rows_left, passes);
  const int height = rows / tiles, taller = rows % tiles;
  for (int tile = 0, row = 0; tile < tiles; ++tile) {
    const int count = height + (tile < taller);
    multiply_rows<kLines>(count, {x[row], x.stride}, block, sums + row * kPanel, ahead);
    row += count;
  }
}

// A dense float32 copy of a block's first `columns`, filled out with zeros.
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

// `work` holds the sums [rows, 64] and then one widened block.
template <class T>
void compute_panel(const Linear& a, int panel, Rows x, Rows y, int rows, float* work) {
  const Matrix& w = a.weight;
  constexpr int kLines = kPanel * sizeof(T) / kLine;
  const int readable = w.packed ? kPanel : std::min(kPanel, w.out - panel * kPanel);
  // A plain matrix's rows share cache sets, so a block that is used twice is copied.
  const bool copy = readable < kPanel || (!w.packed && rows > kTileRows) ||
                    (sizeof(T) < sizeof(float) && rows >= kWidenFromRows);
  const auto at = [&](int k, int p) {
    return static_cast<const T*>(w.data) + p * w.panel_stride() + k * w.row_stride();
  };

  std::fill_n(work, rows * kPanel, 0.0f);
  for (int k = 0; k < w.in; k += kDepth) {
    const Block<T> block{at(k, panel), w.row_stride(), std::min(kDepth, w.in - k)};
    const T* next = k + kDepth < w.in ? at(k + kDepth, panel) : at(0, panel + 1);
    const Rest ahead{reinterpret_cast<const char*>(next), w.row_stride() * int64_t{sizeof(T)},
                     kDepth, 0};
    if (copy) {
      const Block<float> wide = widen_block(block, readable, work + rows * kPanel);
      multiply_block<kLines>(rows, x.from_column(k), wide, work, ahead);
    } else {
      multiply_block<kLines>(rows, x.from_column(k), block, work, ahead);
    }
  }
  for (int r = 0; r < rows; ++r) {
    finish_row(a, panel, y[r], [&](int column) { return in_order<T>(work + r * kPanel, column); });
  }
}

}  // namespace

void linear(const Linear& a, const Workshop& shop) {
  const Matrix& w = a.weight;
  if (w.is_int8()) return linear_int8(a, shop);
  // The odd number of cache lines keeps a tile's rows in different sets.
  const int64_t stride = round_up(w.in, 32) + 16;
  const int most = std::clamp<int64_t>(kStagedBytes / (stride * 4), kWidenFromRows, kMaxStagedRows);
  const int group = ceil_div(a.rows, ceil_div(a.rows, most));
  const int threads = shop.threads_for(int64_t{w.in} * w.out * std::min(a.rows, kTileRows));
  const int64_t per_thread = (group + kDepth) * kPanel;
  float* memory =
      reinterpret_cast<float*>(shop.scratch(4 * (group * stride + threads * per_thread)));
  const Rows staged{memory + threads * per_thread, stride};

  for (int first = 0; first < a.rows; first += group) {
    const int rows = std::min(group, a.rows - first);
    normalize({{a.x[first], a.x.stride}, staged, rows, w.in, a.norm}, shop);
    with_type(w.dtype, [&](auto type) {
      parallel_for(threads, ceil_div(w.out, kPanel), [&](int panel, int thread) {
        compute_panel<decltype(type)>(a, panel, staged, {a.y[first], a.y.stride}, rows,
                                      memory + thread * per_thread);
      });
    });
  }
}

}  // namespace pf::cpu::PF_ISA
