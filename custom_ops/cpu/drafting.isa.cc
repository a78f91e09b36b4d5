// The kernels of a decoder's copy: two that make it, and one that stands in for its head. A user
// waits for the copy, so it is made in one pass, with less care than weights/ takes for a model.
#include <algorithm>
#include <numeric>

#include "core/base/sort_key.h"
#include "cpu/thread_pool.h"
#include "cpu/vec.h"
#include "cpu/vector_kernels.h"

namespace pf::cpu::PF_ISA {
namespace {

// Adding this rounds to an integer and leaves that integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

using Words = uint16_t __attribute__((vector_size(sizeof(Vec) / 2)));

// A group's rows, for kLanes columns.
struct Group {
  Vec rows[kGroup];
  Vec extreme = splat(1e-30f);  // In each column, the value that is farthest from zero.

  template <class T>
  Group(const T* from, int count) {
    for (int k = 0; k < kGroup; ++k) {
      rows[k] = k < count ? load(from + k * kPanel) : Vec{};
      extreme = (Ints(rows[k]) & INT32_MAX) > (Ints(extreme) & INT32_MAX) ? rows[k] : extreme;
    }
  }
};

// Returns result(code) for the code whose level is nearest.
template <class Result>
inline auto at_nearest_level(Vec x, Result result) {
  auto found = result(0);
  PF_UNROLL
  for (int code = 1; code < 16; ++code) {
    found = x > 0.5f * (kLevels[code - 1] + kLevels[code]) ? result(code) : found;
  }
  return found;
}

void write_int4(const Group& group, const Matrix& to, int first, int column) {
  // The extreme value is tried at either end of the levels, and the better fit by least squares
  // sets the scale. Six more tries would make SmolLM2's drafts right 90.3% of the time, not 90.0%.
  Vec scale = group.extreme / kLevels[15], best{};
  for (const float target : {kLevels[15], kLevels[0]}) {
    const Vec inverse = target / group.extreme;
    Vec products{}, squares{};
    for (const Vec& row : group.rows) {
      const Vec level = at_nearest_level(row * inverse, [](int c) { return splat(kLevels[c]); });
      products = multiply_add(level, row, products);
      squares = multiply_add(level, level, squares);
    }
    const Vec fitted = products / squares, explained = fitted * products;
    scale = explained > best ? fitted : scale;
    best = max(explained, best);
  }
  const Bits rounded = (Bits(scale) + 0x8000) >> 16;
  const Words stored = __builtin_convertvector(rounded, Words);
  std::memcpy(const_cast<uint16_t*>(to.scale_at(first, column)), &stored, sizeof stored);
  const Vec inverse = 1 / Vec(rounded << 16);
  auto* codes = const_cast<int8_t*>(to.value_at(first, column));
  for (int k = 0; k < kGroup; k += 8, codes += 4 * kPanel) {
    Bits word{};
    PF_UNROLL
    for (int r = 0; r < 8; ++r) {
      const Bits code =
          at_nearest_level(group.rows[k + r] * inverse, [](uint32_t c) { return Bits{} + c; });
      word |= code << (r % 4 * 8 + r / 4 * 4);
    }
    std::memcpy(codes, &word, sizeof word);
  }
}

constexpr int kSpan = Sketch::kSpan, kSpans = Sketch::kSpans, kWords = Sketch::kWords;

// A span that lacks its second panel repeats the first.
template <class T>
void sketch_span(const Matrix& w, int first, int span, Sketch::Row* rows) {
  const T* panels[2];
  panels[0] = static_cast<const T*>(w.data) + w.offset(0, first);
  panels[1] = panels[0] + (first + kPanel < w.out ? w.panel_stride() : 0);
  for (int k = 0; k < w.in; ++k) {
    Vec values[kSpan / kLanes], high = splat(-kInfinity), negated_low = high;
    PF_UNROLL
    for (int c = 0; c < kSpan; c += kLanes) {
      const Vec v = values[c / kLanes] = load(panels[c / kPanel] + k * kPanel + c % kPanel);
      high = max(high, v);
      negated_low = max(negated_low, -v);
    }
    const float low = rows[k].low[span] = -max_of(negated_low);
    const float step = rows[k].step[span] = (max_of(high) - low) / 15 + 1e-30f;
    for (int word = 0; word < kWords; word += kLanes) {
      Bits nibbles{};
      PF_UNROLL
      for (int j = 0; j < 8; ++j) {
        const Vec level = (values[(j * kWords + word) / kLanes] - low) * (1 / step);
        nibbles |= (Bits(level + kRounder) & 15) << 4 * j;
      }
      std::memcpy(rows[k].words[span] + word, &nibbles, sizeof nibbles);
    }
  }
}

// So many rows of a strip are read side by side, while the next so many are prefetched.
constexpr int kTurn = 8;

struct Input {
  int row;
  float value;
};

// Estimates a strip's logits from `count` inputs, and gives each panel's largest as a sort key.
// `inputs` go on for a turn more, which is only prefetched.
void estimate_strip(const Shortlist& a, int strip, const Input* inputs, int count, uint64_t* keys) {
  const int out = a.sketch.weight.out, first = strip * Sketch::kStrip;
  const int spans = std::min(kSpans, ceil_div(out - first, kSpan));
  const Sketch::Row* rows = a.sketch.rows + int64_t{strip} * a.sketch.weight.in;
  // The sums of nibble j are 16^(j % 4) times too large, which saves shifting it.
  Vec sums[kSpans][kWords / kLanes][8] = {};
  float offsets[kSpans] = {};
  for (const Input* turn = inputs; turn < inputs + count; turn += kTurn) {
    float steps[kTurn][kSpans];
    for (int r = 0; r < kTurn; ++r) {
      const Sketch::Row& row = rows[turn[r].row];
      for (int s = 0; s < kSpans; s += kLanes) {
        store(steps[r] + s, load(row.step + s) * turn[r].value);
        store(offsets + s, load(offsets + s) + load(row.low + s) * turn[r].value);
      }
      __builtin_prefetch(rows[turn[kTurn + r].row].low, 0, 2);
      __builtin_prefetch(rows[turn[kTurn + r].row].step, 0, 2);
    }
    for (int span = 0; span < spans; ++span) {
      for (int word = 0; word < kWords; word += kLanes) {
        Vec total[8];
        std::copy_n(sums[span][word / kLanes], 8, total);
        PF_UNROLL
        for (int r = 0; r < kTurn; ++r) {
          if (word == 0) __builtin_prefetch(rows[turn[kTurn + r].row].words[span], 0, 2);
          Ints nibbles;
          std::memcpy(&nibbles, rows[turn[r].row].words[span] + word, sizeof nibbles);
          PF_UNROLL
          for (int j = 0; j < 8; ++j) {
            const Ints level = (j < 4 ? nibbles : nibbles >> 16) & 15 << j % 4 * 4;
            total[j] =
                multiply_add(__builtin_convertvector(level, Vec), splat(steps[r][span]), total[j]);
          }
        }
        std::copy_n(total, 8, sums[span][word / kLanes]);
      }
    }
  }
  for (int at = 0; at < Sketch::kStrip && first + at < out; at += kPanel) {
    Vec largest = splat(-kInfinity);
    for (int c = at; c < at + kPanel && first + c < out; c += kLanes) {
      const int j = c % kSpan / kWords, left = out - first - c;
      Vec v = sums[c / kSpan][c % kWords / kLanes][j] * (1.0f / (1 << j % 4 * 4));
      if (a.bias) v += load_first(a.bias + first + c, left);
      largest = max(largest, load_first(reinterpret_cast<float*>(&v), left, -kInfinity));
    }
    const int panel = (first + at) / kPanel;
    keys[panel] = sort_key(max_of(largest) + offsets[at / kSpan], panel);
  }
}

template <class T>
void compute_panel(const Shortlist& a, int first) {
  const Matrix& w = a.sketch.weight;
  const T* weights = static_cast<const T*>(w.data) + w.offset(0, first);
  Vec sums[kPanel / kLanes] = {};
  for (int k = 0; k < w.in; ++k, weights += kPanel) {
    PF_UNROLL
    for (int c = 0; c < kPanel; c += kLanes) {
      sums[c / kLanes] = multiply_add(load(weights + c), splat(a.x[k]), sums[c / kLanes]);
    }
  }
  for (int c = 0; c < kPanel && first + c < w.out; c += kLanes) {
    Vec v = sums[c / kLanes] * a.scale;
    if (a.bias) v += load_first(a.bias + first + c, w.out - first - c);
    store(a.y + first + c, a.cap > 0 ? soft_cap(v, a.cap) : v);
  }
}

}  // namespace

void quantise(const Quantise& a, const Workspace& workspace) {
  const int threads = workspace.threads_for(int64_t{a.from.in} * a.from.out);
  with_type(a.from.dtype, [&](auto type) {
    parallel_for(threads, ceil_div(a.from.out, kPanel), [&](int panel, int) {
      for (int first = 0; first < a.from.in; first += kGroup) {
        for (int c = 0; c < kPanel; c += kLanes) {
          const int column = panel * kPanel + c;
          const Group group(
              static_cast<const decltype(type)*>(a.from.data) + a.from.offset(first, column),
              a.from.in - first);
          write_int4(group, a.to, first, column);
        }
      }
    });
  });
}

void sketch(const Sketch& a, const Workspace& workspace) {
  const Matrix& w = a.weight;
  with_type(w.dtype, [&](auto type) {
    parallel_for(workspace.threads_for(int64_t{w.in} * w.out), a.strips(), [&](int strip, int) {
      Sketch::Row* rows = a.rows + int64_t{strip} * w.in;
      std::fill_n(rows, w.in, Sketch::Row{});
      for (int span = 0, first = strip * Sketch::kStrip; span < kSpans && first < w.out;
           ++span, first += kSpan) {
        sketch_span<decltype(type)>(w, first, span, rows);
      }
    });
  });
  std::fill_n(a.spread, w.in, 0.0f);
  for (int64_t row = 0; row < int64_t{a.strips()} * w.in; ++row) {
    a.spread[row % w.in] += std::reduce(a.rows[row].step, a.rows[row].step + kSpans);
  }
}

void shortlist(const Shortlist& a, const Workspace& workspace) {
  // With three eighths of the inputs and 16 panels, an 8-bit copy of t5-small drafts as
  // the model does 997 times in 1,000. A whole head in 8 bits, of four times the bytes, gives 984.
  const Matrix& w = a.sketch.weight;
  const int panels = ceil_div(w.out, kPanel), listed = std::min(panels, 16);
  const int chosen = ceil_div(3 * w.in, 8), count = round_up(chosen, kTurn);
  const int most_keys = std::max(w.in, panels);
  auto* keys = reinterpret_cast<uint64_t*>(
      workspace.scratch(most_keys * sizeof(uint64_t) + (count + kTurn) * sizeof(Input)));
  auto* inputs = reinterpret_cast<Input*>(keys + most_keys);

  for (int k = 0; k < w.in; ++k) keys[k] = sort_key(fabsf(a.x[k]) * a.sketch.spread[k], k);
  std::nth_element(keys, keys + chosen - 1, keys + w.in, std::greater());
  for (int i = 0; i < count + kTurn; ++i) {
    const int row = i < chosen ? index_of(keys[i]) : 0;
    inputs[i] = {row, i < chosen ? a.x[row] * a.scale : 0};
  }
  const int threads = workspace.threads_for(int64_t{w.in} * w.out);
  parallel_for(threads, a.sketch.strips(),
               [&](int strip, int) { estimate_strip(a, strip, inputs, count, keys); });

  std::nth_element(keys, keys + listed - 1, keys + panels, std::greater());
  std::fill_n(a.y, w.out, -kInfinity);
  with_type(w.dtype, [&](auto type) {
    parallel_for(threads, listed,
                 [&](int i, int) { compute_panel<decltype(type)>(a, index_of(keys[i]) * kPanel); });
  });
}

}  // namespace pf::cpu::PF_ISA
