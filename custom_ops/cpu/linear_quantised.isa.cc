// The linear kernel for quantised weights. Each group of a row's inputs becomes integers with a
// scale, so that one instruction does two or four multiply-adds per lane. A group's sum is exact,
// and the groups are added in order, so a row's bits do not depend on its batch.
//
// A reader turns the kStep rows of a block at `rows` into vectors that hold kDepth rows of a column
// in each lane. A column takes kColumnBytes there.
#include <array>
#include <limits>

#include "cpu/linear.h"

namespace pf::cpu::PF_ISA {
namespace {

using Words = uint16_t __attribute__((vector_size(sizeof(Vec))));
using Bytes = uint8_t __attribute__((vector_size(sizeof(Vec))));

// A 4-bit block stores this many rows of a column together.
constexpr int kStep = 8;

// Tiles take turns at this many blocks, which stay in the L1 cache beside those that are arriving.
constexpr int kBlocksAtOnce = 2;

// From this many tiles on, quads are read once into a Copy. Zen 5 gains nothing, since it shuffles
// in idle pipes, but with 512 bits Intel's cores have only the two pipes that also multiply.
constexpr int kTilesToCopy = 4;

// Without VNNI a product needs a register on its way to the sum.
constexpr int kTileRows = kRegisters == 16 && !kHasVnni ? 4 : 6;

template <class To>
inline To load_as(const void* from) {
  To v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

// One group of one row's inputs, quantised to the range of T. The weights that they meet are
// kExcess too high, which makes them unsigned.
template <class T, int kExcess>
struct Inputs {
  static constexpr int kSize = kGroup, kTop = std::numeric_limits<T>::max();
  T values[kSize];
  float scale;
  int32_t start;  // The initial value of the group's sums, which takes the excess away.

  void set(const float* x, int count) {
    Vec v[kGroup / kLanes];
    // Compared as integers, so that a NaN is the largest and reaches the scale.
    const auto larger = [](Vec a, Vec b) { return Ints(a) > Ints(b) ? a : b; };
    Vec sizes = splat(1e-30f), total{};
    PF_UNROLL
    for (int i = 0; i < kGroup; i += kLanes) {
      v[i / kLanes] = i < count ? load_first(x + i, count - i) : Vec{};
      sizes = larger(sizes, Vec(Ints(v[i / kLanes]) & 0x7fffffff));
    }
    const float largest = fold(sizes, larger);
    scale = largest / kTop;
    int32_t rounded[kGroup];
    PF_UNROLL
    for (int i = 0; i < kGroup; i += kLanes) {
      // Adding 1.5 * 2^23 rounds to an integer and leaves that integer in the low bits.
      const Vec shifted = multiply_add(v[i / kLanes], splat(kTop / largest), splat(0x1.8p23f));
      std::memcpy(rounded + i, &shifted, sizeof shifted);
      total += shifted - 0x1.8p23f;
    }
    std::copy_n(rounded, kGroup, values);
    start = kExcess && largest < kInfinity ? -kExcess * static_cast<int32_t>(sum_of(total)) : 0;
  }
};

// Two vectors, for 2 * kLanes neighbouring columns.
using Strip = std::array<Ints, 2>;

// For the readers whose lanes are in the order of the columns.
struct InOrder {
  static Strip read_scales(const BFloat* from) {
    return {Ints(load(from)), Ints(load(from + kLanes))};
  }
  static Vec read_sums(const float* sums, int column) { return load(sums + column); }
};

// 8-bit weights, widened for inputs of 16 bits.
struct Int8Pairs : InOrder {
  using Input = Inputs<int16_t, 0>;
  static constexpr int kBits = 8, kDepth = 2, kColumnBytes = 2;

  static Strip read(const int8_t* rows, int row) {
    return {load_pairs(rows + row * kPanel), load_pairs(rows + row * kPanel + 2 * kLanes)};
  }
};

// 8-bit weights for inputs of 8 bits. Two pairs of rows are interleaved within each 128 bits, which
// is the fastest way: of every eight columns, one vector gets the first four and one the rest.
struct Int8Quads {
  using Input = Inputs<int8_t, 128>;
  static constexpr int kBits = 8, kDepth = 4, kColumnBytes = 2;

  template <uint16_t... kWord>
  static Strip interleave(Words a, Words b, std::integer_sequence<uint16_t, kWord...>) {
    constexpr Words kFirst{uint16_t(kWord % 2 * 2 * kLanes + kWord / 8 * 8 + kWord % 8 / 2)...};
    return {Ints(__builtin_shuffle(a, b, kFirst)), Ints(__builtin_shuffle(a, b, kFirst + 4))};
  }
  static Strip interleave(Words a, Words b) {
    return interleave(a, b, std::make_integer_sequence<uint16_t, 2 * kLanes>());
  }

  static Strip read(const int8_t* rows, int row) {
    return interleave(load_as<Words>(rows + row * kPanel) ^ 0x8080,
                      load_as<Words>(rows + (row + 2) * kPanel) ^ 0x8080);
  }
  static Strip read_scales(const BFloat* from) { return interleave(Words{}, load_as<Words>(from)); }
  static Vec read_sums(const float* sums, int column) {
    const float* strip = sums + column / (2 * kLanes) * 2 * kLanes;
    const Vec a = load(strip), b = load(strip + kLanes);
    constexpr auto lane_of = [](uint32_t c) { return c / 4 % 2 * kLanes + c / 8 * 4 + c % 4; };
    if (strip == sums + column) return shuffle(a, b, lane_of);
    return shuffle(a, b, [=](uint32_t c) { return lane_of(kLanes + c); });
  }
};

// 4-bit weights for inputs of 8 bits. With the excess, a level has 7 bits, which every instruction
// set multiplies exactly.
struct Int4Quads : InOrder {
  using Input = Inputs<int8_t, -kLevels[0]>;
  static constexpr int kBits = 4, kDepth = 4, kColumnBytes = 4;
  static_assert(kLevels[15] - kLevels[0] < 128);

  template <int... kByte>
  static constexpr Bytes table(std::integer_sequence<int, kByte...>) {
    return Bytes{uint8_t(kLevels[kByte % 16] - kLevels[0])...};
  }

  static Strip read(const int8_t* rows, int row) {
    constexpr Bytes kTable = table(std::make_integer_sequence<int, sizeof(Vec)>());
    const auto levels = [&](const int8_t* codes) {
      return look_up_bytes(Ints(kTable), load_as<Ints>(codes) >> row & 0x0f0f0f0f);
    };
    return {levels(rows), levels(rows + sizeof(Vec))};
  }
};

// An 8-bit block that holds what a reader of quads has read, so that many tiles need not repeat it.
template <class Reader>
struct Copy : Reader {
  static constexpr int kBits = 8, kColumnBytes = 4;

  static void write(const int8_t* block, int8_t* to) {
    for (int k = 0; k < kGroup; k += kStep, block += kPanel * Reader::kBits) {
      PF_UNROLL
      for (int row = 0; row < kStep; row += 4) {
        PF_UNROLL
        for (int c = 0; c < kPanel; c += 2 * kLanes) {
          for (const Ints vector : Reader::read(block + c * Reader::kColumnBytes, row)) {
            std::memcpy(to, &vector, sizeof vector);
            to += sizeof vector;
          }
        }
      }
    }
    std::memcpy(to, block, kPanel * sizeof(BFloat));
  }
  static Strip read(const int8_t* rows, int row) {
    return {load_as<Ints>(rows + row * kPanel), load_as<Ints>(rows + row * kPanel + sizeof(Vec))};
  }
};

// Asks for every line of a step, since one that is left out stalls the stream. On Zen 5, decoding
// is up to a sixth faster if they go straight to the L1 cache.
template <int kMostLines>
inline void fetch(Prefetcher& ahead) {
  PF_UNROLL
  for (int line = 0; line < kMostLines; ++line) {
    if (line > 0 && line * kLine >= ahead.step) break;
    __builtin_prefetch(ahead.next + line * kLine);
  }
  ahead.next += ahead.step;
}

// A tile is half as wide as one of floats, so that its integer and float sums both fit in
// registers.
constexpr int quantised_vectors(int rows) { return std::max(2, tile_vectors(2 * rows)); }

// Some consecutive blocks of a panel, and the inputs that they meet.
template <class Reader>
struct Blocks {
  const int8_t* data;
  int count;
  const typename Reader::Input* x;  // [count, rows]
  int rows;
};

// sums[kRows][kVectors * kLanes] += the rows from `first_row` on @ the columns from `column` on.
template <class Reader, int kRows>
__attribute__((noinline)) void multiply_tile(const Blocks<Reader>& blocks, int first_row,
                                             int column, float* sums, Prefetcher ahead) {
  constexpr int kVectors = quantised_vectors(kRows), kBytes = block_bytes(Reader::kBits);
  // A lone row's few sums would each wait for the last product, so it has two sets of them.
  constexpr int kSets = kRows == 1 && kRegisters > 16 ? 2 : 1;
  Vec outputs[kRows][kVectors];
  PF_UNROLL
  for (int r = 0; r < kRows; ++r) {
    PF_UNROLL
    for (int v = 0; v < kVectors; ++v) outputs[r][v] = load(sums + r * kPanel + v * kLanes);
  }
  const auto* x = blocks.x + first_row;
  const int8_t *block = blocks.data, *end = block + int64_t{blocks.count} * kBytes;
  do {
    Ints totals[kSets][kRows][kVectors] = {};
    PF_UNROLL
    for (int r = 0; r < kRows; ++r) {
      PF_UNROLL
      for (Ints& total : totals[0][r]) total += x[r].start;
    }
    const int8_t* rows = block + column * Reader::kColumnBytes;
#pragma GCC unroll 1
    for (int k = 0; k < kGroup; k += kStep, rows += kPanel * Reader::kBits) {
      fetch<ceil_div(kBytes * kVectors * kLanes / kPanel * kStep / kGroup, kLine)>(ahead);
      PF_UNROLL
      for (int row = 0; row < kStep; row += Reader::kDepth) {
        PF_UNROLL
        for (int v = 0; v < kVectors; v += 2) {
          const Strip weights = Reader::read(rows + v * kLanes * Reader::kColumnBytes, row);
          PF_UNROLL
          for (int r = 0; r < kRows; ++r) {
            const Ints inputs = Ints{} + load_as<int32_t>(x[r].values + k + row);
            constexpr auto add = Reader::kDepth == 2 ? add_pair_products : add_quad_products;
            Ints* total = totals[row / Reader::kDepth % kSets][r] + v;
            total[0] = add(inputs, weights[0], total[0]);
            total[1] = add(inputs, weights[1], total[1]);
          }
        }
      }
    }
    block += kBytes;
    const auto* scales = reinterpret_cast<const BFloat*>(block) - kPanel + column;
    PF_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Vec scale = Vec(Reader::read_scales(scales + v / 2 * 2 * kLanes)[v % 2]);
      PF_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Ints total = kSets == 1 ? totals[0][r][v] : totals[0][r][v] + totals[kSets - 1][r][v];
        outputs[r][v] =
            multiply_add(__builtin_convertvector(total, Vec) * x[r].scale, scale, outputs[r][v]);
      }
    }
    x += blocks.rows;
  } while (block != end);
  PF_UNROLL
  for (int r = 0; r < kRows; ++r) {
    PF_UNROLL
    for (int v = 0; v < kVectors; ++v) store(sums + r * kPanel + v * kLanes, outputs[r][v]);
  }
}

// Multiplies all rows by some blocks, and meanwhile prefetches as many.
template <class Reader>
void multiply_blocks(const Blocks<Reader>& blocks, const Tiling& tiling, float* sums,
                     Prefetcher ahead) {
  for (int tile = 0, row = 0; tile < tiling.tiles; row += tiling.rows(tile++)) {
    with_rows<kTileRows>(tiling.rows(tile), [&](auto rows) {
      for (int c = 0; c < kPanel; c += quantised_vectors(rows) * kLanes) {
        multiply_tile<Reader, rows>(blocks, row, c, sums + row * kPanel + c, ahead);
        ahead.next += ahead.step * blocks.count * (kGroup / kStep);
      }
    });
  }
}

template <class Reader>
void compute_panel(const Matrix& w, const WorkItem<typename Reader::Input>& item) {
  constexpr int kBytes = block_bytes(Reader::kBits);
  const Tiling tiling(item.rows, kTileRows);
  const auto strips = [](int rows) { return kPanel / kLanes / quantised_vectors(rows); };
  const int passes = tiling.taller * strips(tiling.height + 1) +
                     (tiling.tiles - tiling.taller) * strips(tiling.height);
  const int step = ceil_div(kBytes, passes * (kGroup / kStep));
  const int most = passes == 1 ? w.groups() : kBlocksAtOnce;
  const int distance = kPrefetchDistance + (passes == 1 ? 0 : kBytes);
  for (int group = 0; group < w.groups(); group += most) {
    const Blocks<Reader> blocks{w.block(item.first_panel, group),
                                std::min(most, w.groups() - group),
                                item.x + int64_t{group} * item.rows, item.rows};
    const Prefetcher ahead{reinterpret_cast<const char*>(blocks.data) + distance, step};
    if constexpr (Reader::kDepth == 4) {
      if (tiling.tiles >= kTilesToCopy) {
        alignas(kLine) int8_t copy[kBlocksAtOnce][block_bytes(8)];
        for (int b = 0; b < blocks.count; ++b)
          Copy<Reader>::write(blocks.data + b * kBytes, copy[b]);
        multiply_blocks<Copy<Reader>>({*copy, blocks.count, blocks.x, blocks.rows}, tiling,
                                      item.sums, ahead);
        continue;
      }
    }
    multiply_blocks(blocks, tiling, item.sums, ahead);
  }
}

template <class Reader>
void multiply(const Linear& a, const Workspace& workspace) {
  for_each_work_item<typename Reader::Input>(
      a, workspace, {.panels_per_item = 1}, [](const Linear& product, const auto& item) {
        compute_panel<Reader>(product.weight, item);
        finish(product, item, [](const float* sums, int c) { return Reader::read_sums(sums, c); });
      });
}

}  // namespace

void linear_quantised(const Linear& a, const Workspace& workspace) {
  if (a.weight.bits == 4) return multiply<Int4Quads>(a, workspace);
  // Without VNNI, moving the weights' signs to 8-bit inputs avoids saturation, but gains no speed.
  if constexpr (kHasVnni) {
    if (a.weight.rounds_inputs) return multiply<Int8Quads>(a, workspace);
  }
  multiply<Int8Pairs>(a, workspace);
}

}  // namespace pf::cpu::PF_ISA
