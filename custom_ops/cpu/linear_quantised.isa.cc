// The linear kernel for quantised weights. Each group of a row's inputs becomes integers with a
// scale, so that one instruction does two or four multiply-adds per lane. A group's sum is exact,
// and the groups are added in order, so a row's bits do not depend on its batch.
//
// A Reader turns a block into vectors that hold kDepth rows of a column in each lane.
#include <limits>

#include "cpu/linear.h"

namespace pf::cpu::PF_ISA {
namespace {

using Words = uint16_t __attribute__((vector_size(sizeof(Vec))));
using Bytes = uint8_t __attribute__((vector_size(sizeof(Vec))));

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
struct Strip {
  Ints vectors[2];
};

// For the readers whose lanes are in the order of the columns.
struct InOrder {
  static void read_scales(const BFloat* from, float* to) {
    for (int c = 0; c < kPanel; c += kLanes) store(to + c, load(from + c));
  }
  static Vec read_sums(const float* sums, int column) { return load(sums + column); }
};

// 8-bit weights, widened for inputs of 16 bits.
struct Int8Pairs : InOrder {
  using Input = Inputs<int16_t, 0>;
  static constexpr int kBits = 8, kDepth = 2, kStep = 2;

  static Strip read(const int8_t* rows, int, int column) {
    return {{load_pairs(rows + 2 * column), load_pairs(rows + 2 * (column + kLanes))}};
  }
};

// 8-bit weights for inputs of 8 bits. Two pairs of rows are interleaved within each 128 bits, which
// is the fastest way: of every eight columns, one vector gets the first four and the other the
// rest.
struct Int8Quads {
  using Input = Inputs<int8_t, 128>;
  static constexpr int kBits = 8, kDepth = 4, kStep = 4;

  template <uint16_t... kWord>
  static Strip interleave(Words a, Words b, std::integer_sequence<uint16_t, kWord...>) {
    constexpr Words kFirst{uint16_t(kWord % 2 * 2 * kLanes + kWord / 8 * 8 + kWord % 8 / 2)...};
    return {{Ints(__builtin_shuffle(a, b, kFirst)), Ints(__builtin_shuffle(a, b, kFirst + 4))}};
  }
  static Strip interleave(Words a, Words b) {
    return interleave(a, b, std::make_integer_sequence<uint16_t, 2 * kLanes>());
  }

  static Strip read(const int8_t* rows, int, int column) {
    return interleave(load_as<Words>(rows + 2 * column) ^ 0x8080,
                      load_as<Words>(rows + 2 * (kPanel + column)) ^ 0x8080);
  }
  static void read_scales(const BFloat* from, float* to) {
    for (int c = 0; c < kPanel; c += 2 * kLanes) {
      const Strip wide = interleave(Words{}, load_as<Words>(from + c));
      for (int v = 0; v < 2; ++v) store(to + c + v * kLanes, Vec(wide.vectors[v]));
    }
  }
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
  static constexpr int kBits = 4, kDepth = 4, kStep = 8;
  static_assert(kLevels[15] - kLevels[0] < 128);

  template <int... kByte>
  static constexpr Bytes table(std::integer_sequence<int, kByte...>) {
    return Bytes{uint8_t(kLevels[kByte % 16] - kLevels[0])...};
  }

  static Strip read(const int8_t* rows, int row, int column) {
    constexpr Bytes kTable = table(std::make_integer_sequence<int, sizeof(Vec)>());
    const auto levels = [&](int first) {
      const Ints codes = load_as<Ints>(rows + 4 * first) >> row;
      return look_up_bytes(Ints(kTable), codes & 0x0f0f0f0f);
    };
    return {{levels(column), levels(column + kLanes)}};
  }
};

// A copy of what Reader has read, in which a step is one vector after another.
template <class Reader>
struct Copy {
  using Input = typename Reader::Input;
  static constexpr int kBits = 8, kDepth = 4, kStep = 4;

  static void write(const int8_t* block, int8_t* to) {
    for (int k = 0; k < kGroup;
         k += Reader::kStep, block += Reader::kStep * kPanel * Reader::kBits / 8) {
      PF_UNROLL
      for (int row = 0; row < Reader::kStep; row += kDepth) {
        PF_UNROLL
        for (int c = 0; c < kPanel; c += 2 * kLanes) {
          for (const Ints& vector : Reader::read(block, row, c).vectors) {
            std::memcpy(to, &vector, sizeof vector);
            to += sizeof vector;
          }
        }
      }
    }
  }
  static Strip read(const int8_t* rows, int, int column) {
    return {{load_as<Ints>(rows + 4 * column), load_as<Ints>(rows + 4 * (column + kLanes))}};
  }
};

// sums[kRows][kVectors * kLanes] += x[kRows] @ a block's columns from `column` on. A step takes
// Reader::kStep rows of the block.
template <class Reader, int kRows, int kVectors>
__attribute__((always_inline)) inline void multiply_tile(const typename Reader::Input* x,
                                                         const int8_t* block, const float* scales,
                                                         int column, float* sums,
                                                         Prefetcher& ahead) {
  constexpr int kStepBytes = Reader::kStep * kPanel * Reader::kBits / 8;
  Ints total[kRows][kVectors];
  PF_UNROLL
  for (int r = 0; r < kRows; ++r) {
    PF_UNROLL
    for (Ints& each : total[r]) each = Ints{} + x[r].start;
  }
#pragma GCC unroll 1
  for (int k = 0; k < kGroup; k += Reader::kStep, block += kStepBytes) {
    ahead.fetch<ceil_div(kStepBytes * kVectors * kLanes / kPanel, kLine)>();
    PF_UNROLL
    for (int row = 0; row < Reader::kStep; row += Reader::kDepth) {
      Strip strips[kVectors / 2];
      PF_UNROLL
      for (int v = 0; v < kVectors; v += 2)
        strips[v / 2] = Reader::read(block, row, column + v * kLanes);
      PF_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Ints inputs = Ints{} + load_as<int32_t>(x[r].values + k + row);
        PF_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Ints weights = strips[v / 2].vectors[v % 2];
          total[r][v] = Reader::kDepth == 2 ? add_pair_products(inputs, weights, total[r][v])
                                            : add_quad_products(inputs, weights, total[r][v]);
        }
      }
    }
  }
  PF_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Vec scale = splat(x[r].scale);
    PF_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* sum = sums + r * kPanel + column + v * kLanes;
      const Vec part = __builtin_convertvector(total[r][v], Vec) * scale;
      store(sum, multiply_add(part, load(scales + column + v * kLanes), load(sum)));
    }
  }
}

// Some consecutive blocks of a panel, and their widened scales.
struct Blocks {
  const int8_t* values;
  const float* scales;
  int count;
};

// Multiplies up to kRows rows by the whole width of some blocks. The inputs of one block are
// `stride` apart from those of the next.
template <class Reader, int kRows = kTileRows>
void multiply_rows(int rows, const typename Reader::Input* x, int stride, Blocks blocks,
                   float* sums, Prefetcher& ahead) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_rows<Reader, kRows - 1>(rows, x, stride, blocks, sums, ahead);
  }
  constexpr int kVectors = tile_vectors(kRows);
  Prefetcher own = ahead;
  for (int b = 0; b < blocks.count; ++b, x += stride) {
    for (int c = 0; c < kPanel; c += kVectors * kLanes) {
      multiply_tile<Reader, kRows, kVectors>(x, blocks.values + b * block_bytes(Reader::kBits),
                                             blocks.scales + b * kPanel, c, sums, own);
    }
  }
  ahead = own;
}

constexpr int kAtOnce = 4, kCopyFrom = 2, kFar = 4096;

template <class Reader>
void compute_panel(const Linear& a, const WorkItem<typename Reader::Input>& item, int panel,
                   float* sums) {
  constexpr int kBytes = block_bytes(Reader::kBits), kValueBytes = kBytes - 2 * kPanel;
  const int rows = item.rows, groups = a.weight.groups();
  const Tiling tiling(rows, kTileRows);
  const bool copies = Reader::kDepth == 4 && tiling.tiles >= kCopyFrom;
  const int step = ceil_div(kBytes, tiling.passes() * kGroup / (copies ? 4 : Reader::kStep));
  const int most = tiling.tiles == 1 ? 1 : kAtOnce;
  alignas(kLine) float scales[kAtOnce * kPanel];
  alignas(kLine) int8_t copy[kAtOnce * block_bytes(8)];
  for (int group = 0; group < groups; group += most) {
    const Blocks blocks{a.weight.block(panel, group), scales, std::min(most, groups - group)};
    for (int b = 0; b < blocks.count; ++b) {
      const int8_t* block = blocks.values + b * kBytes;
      Reader::read_scales(reinterpret_cast<const BFloat*>(block + kValueBytes),
                          scales + b * kPanel);
      if constexpr (Reader::kDepth == 4) {
        if (copies) Copy<Reader>::write(block, copy + b * block_bytes(8));
      }
    }
    Prefetcher ahead{reinterpret_cast<const char*>(blocks.values + std::max(kFar, most * kBytes)),
                     step};
    for (int tile = 0, row = 0; row < rows; row += tiling.rows(tile++)) {
      const auto* x = item.x + int64_t{group} * rows + row;
      if constexpr (Reader::kDepth == 4) {
        if (copies) {
          multiply_rows<Copy<Reader>>(tiling.rows(tile), x, rows, {copy, scales, blocks.count},
                                      sums + row * kPanel, ahead);
          continue;
        }
      }
      multiply_rows<Reader>(tiling.rows(tile), x, rows, blocks, sums + row * kPanel, ahead);
    }
  }
}

template <class Reader>
void multiply(const Linear& a, const Workspace& workspace) {
  for_each_work_item<typename Reader::Input>(
      a, workspace, {.panels_per_item = 1}, [](const Linear& product, const auto& item) {
        compute_panel<Reader>(product, item, item.first_panel, item.sums);
        finish(product, item,
               [](const float* sums, int column) { return Reader::read_sums(sums, column); });
      });
}

}  // namespace

void linear_quantised(const Linear& a, const Workspace& workspace) {
  if (a.weight.bits == 4) return multiply<Int4Quads>(a, workspace);
  if constexpr (kHasVnni) {
    if (a.weight.rounds_inputs) return multiply<Int8Quads>(a, workspace);
  }
  multiply<Int8Pairs>(a, workspace);
}

}  // namespace pf::cpu::PF_ISA
