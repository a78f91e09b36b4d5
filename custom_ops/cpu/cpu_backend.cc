// The CPU back end: the choice of instruction set and threads, and the kernels that only move data.
#include <algorithm>
#include <cstdlib>

#include "core/backend.h"
#include "core/record.h"
#include "core/search_rules.h"
#include "cpu/half.h"
#include "cpu/thread_pool.h"
#include "cpu/vector_kernels.h"

namespace pf::cpu {
namespace {

struct InstructionSet {
  std::string_view name;
  decltype(&portable::normalize) normalize;
  decltype(&portable::linear) linear;
  decltype(&portable::attend) attend;
  decltype(&portable::top_k) top_k;
  decltype(&portable::sample) sample;
};

#define PF_INSTRUCTION_SET(isa) \
  InstructionSet { #isa, isa::normalize, isa::linear, isa::attend, isa::top_k, isa::sample }

// What this processor can run, widest first.
const std::vector<InstructionSet>& instruction_sets() {
  // Never destroyed: a daemon thread may still be decoding when the process exits.
  static const auto* sets = [] {
    auto* found = new std::vector<InstructionSet>;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f")) found->push_back(PF_INSTRUCTION_SET(avx512));
    // Every processor with these two also has F16C.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      found->push_back(PF_INSTRUCTION_SET(avx2));
    }
#endif
    found->push_back(PF_INSTRUCTION_SET(portable));
    return found;
  }();
  return *sets;
}

std::string instruction_set_names() {
  std::string names;
  for (const InstructionSet& set : instruction_sets()) names.append(",").append(set.name);
  return names.substr(1);
}

std::string setting(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

const InstructionSet& chosen_instruction_set() {
  const std::string forced = setting("PADDLE_FAST_ISA");
  for (const InstructionSet& set : instruction_sets()) {
    if (forced.empty() || forced == set.name) return set;
  }
  fail(PF_INVALID, "PADDLE_FAST_ISA is '", forced, "'; on this processor it must be one of ",
       instruction_set_names());
}

// More threads than cores would only wait for each other.
int chosen_threads(int requested) {
  // Decoding is bound by memory, which this many cores saturate.
  constexpr int kMostByDefault = 16;
  if (const std::string text = setting("PADDLE_FAST_THREADS"); requested == 0 && !text.empty()) {
    const std::string line = "environment PADDLE_FAST_THREADS=" + text;
    requested = Record(line).size("PADDLE_FAST_THREADS");
  }
  return std::min(requested > 0 ? requested : kMostByDefault, available_cores());
}

struct OneThread {
  static constexpr int rank = 0, size = 1;
  void sync() const {}
  void count_down(int32_t* counter) const { --*counter; }
};

class CpuBackend final : public Backend {
 public:
  CpuBackend(const pf_call& call, int threads)
      : Backend(call),
        set_(chosen_instruction_set()),
        shop_{chosen_threads(threads), [this](int64_t bytes) { return scratch(bytes); }} {}

  void normalize(const Normalize& a) override { set_.normalize(a, shop_); }
  void linear(const Linear& a) override { set_.linear(a, shop_); }
  void attend(const Attend& a) override { set_.attend(a, shop_); }
  void top_k(const TopK& a) override { set_.top_k(a, shop_); }
  void sample(const Sample& a) override { set_.sample(a, shop_); }

  void embed(const Embed& a) override {
    const int width = a.table.in;
    with_type(a.table.dtype, [&](auto type) {
      // Each element of a column is a cache miss.
      for_rows(a.rows, 16 * width, [&](int row) {
        const int token = a.tokens[row];
        const auto* column =
            static_cast<const decltype(type)*>(a.table.data) + a.table.offset(0, token);
        for (int i = 0; i < width; ++i) {
          float x = token == a.zero_id ? 0 : widen(column[i * a.table.row_stride()]) * a.scale;
          if (a.positions) x += a.positions[int64_t{a.position[row]} * width + i];
          a.y[row][i] = x;
        }
      });
    });
  }

  void append(const Append& a) override {
    const int size = a.cache.head_size;
    with_type(a.cache.dtype, [&](auto type) {
      const auto write = [&](const Plane& plane, const float* from, int row) {
        for (int head = 0; head < a.cache.heads; ++head) {
          auto* to = static_cast<decltype(type)*>(plane.data) +
                     plane.start(a.sequence[row], head, a.position[row]);
          for (int i = 0; i < size; i += plane.chunk, to += plane.chunk_stride) {
            for (int e = 0; e < plane.chunk; ++e) narrow(*from++, to[e]);
          }
        }
      };
      for_rows(a.rows, 2 * a.cache.heads * size, [&](int row) {
        write(a.cache.keys, a.keys[row], row);
        write(a.cache.values, a.values[row], row);
      });
    });
  }

  void convert(const Convert& a) override {
    with_type(a.from_dtype, [&](auto from_type) {
      with_type(a.to_dtype, [&](auto to_type) {
        const auto* from = static_cast<const decltype(from_type)*>(a.from);
        auto* to = static_cast<decltype(to_type)*>(a.to);
        for (int64_t i = 0; i < a.count; ++i) narrow(widen(from[i]), to[i]);
      });
    });
  }

  void fingerprint(const Fingerprint& a) override {
    for (int t = 0; t < a.count; ++t) {
      for (int i = 0; i < kFingerprintSize; ++i) a.take(t, i);
    }
  }

  // Slots with nothing to compute are dropped.
  int schedule(const Search& s) override {
    int rows = 0;
    for (int slot = 0; slot < s.slots(); ++slot) {
      s.row_of[slot] = -1;
      if (needs_row(s, slot)) fill_row(s, slot, rows++);
    }
    return rows;
  }

  void constrain(const Search& s, Rows logits, int rows) override {
    for (int row = 0; row < rows; ++row) constrain_row(s, row, logits[row], OneThread{});
  }

  void advance(const Search& s) override {
    for (int b = 0; b < s.sentences; ++b) advance_sentence(s, b, OneThread{});
  }

  void repeat(const Loop& loop) override {
    for (int step = 0; step < loop.max_steps && *loop.running > 0; ++step) {
      loop.step();
      if (std::chrono::steady_clock::now() >= loop.pause_at) break;
    }
  }

  void copy_to_device(void* to, const void* from, int64_t bytes) override {
    std::memcpy(to, from, bytes);
  }

  void copy_to_host(void* to, const void* from, int64_t bytes) override {
    std::memcpy(to, from, bytes);
  }

 private:
  template <class Body>
  void for_rows(int rows, int64_t work_per_row, const Body& body) {
    parallel_for(shop_.threads_for(rows * work_per_row), rows, [&](int row, int) { body(row); });
  }

  const InstructionSet& set_;
  const Workshop shop_;
};

}  // namespace
}  // namespace pf::cpu

namespace pf {

std::unique_ptr<Backend> make_cpu_backend(const pf_call& call, int threads) {
  return std::make_unique<cpu::CpuBackend>(call, threads);
}

std::string describe_cpu() {
  return "isa=" + std::string(cpu::chosen_instruction_set().name) +
         " isas=" + cpu::instruction_set_names() +
         " threads=" + std::to_string(cpu::chosen_threads(0));
}

}  // namespace pf
