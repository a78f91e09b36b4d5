// The CPU back end: the simple kernels, and the dispatch of the others to an instruction set.
#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>

#include "core/kernels/backend.h"
#include "core/search/advance.h"
#include "core/search/logits_processors.h"
#include "core/search/schedule.h"
#include "cpu/forecast.h"
#include "cpu/half.h"
#include "cpu/machine.h"
#include "cpu/thread_pool.h"

namespace pf::cpu {
namespace {

// A token's embedding is stored as one column of a matrix.
void read_column(const Matrix matrix, int column, float* to) {
  if (matrix.is_quantised()) {
    for (int first = 0; first < matrix.in; first += kGroup) {
      const float scale = widen(BFloat{*matrix.scale_at(first, column)});
      const int end = std::min(first + kGroup, matrix.in);
      for (int row = first; row < end; ++row) to[row] = matrix.value(row, column) * scale;
    }
    return;
  }
  with_type(matrix.dtype, [&](auto type) {
    const auto* from = static_cast<const decltype(type)*>(matrix.data) + matrix.offset(0, column);
    for (int i = 0; i < matrix.in; ++i) to[i] = widen(from[i * matrix.row_stride()]);
  });
}

// The ThreadGroup on which the CPU runs the code that it shares with the GPU.
struct OneThread {
  static constexpr int rank = 0, size = 1;
  void sync() const {}
  int add(int32_t* counter, int n) const { return std::exchange(*counter, *counter + n); }
  void sort(uint64_t* keys, int count, int wanted) const {
    std::partial_sort(keys, keys + wanted, keys + count, std::greater());
  }
};

class CpuBackend final : public Backend {
 public:
  CpuBackend(Allocator& allocator, int threads)
      : Backend(allocator),
        set_(chosen_instruction_set()),
        workspace_{.threads = chosen_threads(threads),
                   .scratch = Scratch(*this),
                   .linear_quantised = set_.linear_quantised,
                   .bfloat16_products = set_.bfloat16_products} {}

  void normalize(const Normalize& a) override { set_.normalize(a, workspace_); }
  void rotate(const Rotate& a) override { set_.rotate(a, workspace_); }
  void append(const Append& a) override { set_.append(a, workspace_); }
  void attend(const Attend& a) override { set_.attend(a, workspace_); }
  void top_k(const TopK& a) override { set_.top_k(a, workspace_); }
  void sample(const Sample& a) override { set_.sample(a, workspace_); }
  void quantise(const Quantise& a) override { set_.quantise(a, workspace_); }
  void sketch(const Sketch& a) override { set_.sketch(a, workspace_); }
  void shortlist(const Shortlist& a) override { set_.shortlist(a, workspace_); }

  void linear(const Linear& a) override {
    // The kernel stages the rows once for both matrices, so they must be of one kind.
    const auto kind = [](const Matrix& w) {
      return std::tuple(w.dtype, w.bits, w.packed, w.rounds_inputs);
    };
    if (a.gate.data && kind(a.gate) != kind(a.weight)) {
      linear(a.ungated());
      return linear(a.gating());
    }
    workspace_.upcoming = forecast_.after(a.weight);
    set_.linear(a, workspace_);
  }

  void linear_top_k(const Linear& product, const TopK& a) override {
    workspace_.upcoming = forecast_.after(product.weight);
    set_.linear_top_k(product, a, workspace_);
  }

  void embed(const Embed& a) override {
    const int width = a.table.in;
    // The work counts 16-fold, because each element of a column is a cache miss.
    for_rows(a.rows, 16 * width, [&](int row) {
      const int token = a.tokens[row];
      float* y = a.y[row];
      if (const float* given = a.vector_of(row)) {
        std::copy_n(given, width, y);
      } else if (a.column_of(token) < 0) {
        std::fill_n(y, width, 0.0f);
      } else {
        read_column(a.table, a.column_of(token), y);
        for (int i = 0; i < width; ++i) y[i] *= a.scale;
      }
      const auto add_row = [&](const float* table, int64_t index) {
        for (int i = 0; i < width; ++i) y[i] += table[index * width + i];
      };
      if (a.positions) add_row(a.positions, a.position[row]);
      if (a.types) add_row(a.types, a.type[row]);
    });
  }

  void limit_capacity(const LimitCapacity& a) override {
    for_rows(a.experts, a.rows, [&](int expert) { a.admit(expert); });
  }

  // A counting sort: each expert's offset goes down from its end to its start.
  void sort_by_expert(const Routing& a) override {
    std::fill_n(a.offsets, a.experts + 1, 0);
    for (int choice = 0; choice < a.choices(); ++choice) {
      if (const int e = a.expert_of(choice); e >= 0) ++a.offsets[e];
    }
    std::partial_sum(a.offsets, a.offsets + a.experts + 1, a.offsets);
    for (int choice = a.choices() - 1; choice >= 0; --choice) {
      if (const int e = a.expert_of(choice); e >= 0) a.place(choice, --a.offsets[e]);
    }
  }

  void expert_linear(const ExpertLinear& a) override {
    const Routing& routing = a.routing;
    const int in = a.linear.weight.in;
    for (int e = 0; e < routing.experts; ++e) {
      const int first = routing.offsets[e], rows = routing.offsets[e + 1] - first;
      if (rows == 0) continue;
      Linear own = a.linear_of(e);
      own.rows = rows;
      own.y.data = own.y[first];
      if (a.gathers) {
        gathered_.resize(std::max<size_t>(gathered_.size(), int64_t{rows} * in));
        own.x = {gathered_.data(), in};
        for (int r = 0; r < rows; ++r) {
          std::copy_n(a.linear.x[routing.source_row[first + r]], in, own.x[r]);
        }
      } else {
        own.x.data = own.x[first];
      }
      linear(own);
    }
  }

  void mix_experts(const MixExperts& a) override {
    for_rows(a.routing.rows, int64_t{a.routing.chosen} * a.width,
             [&](int row) { a.apply(row, 0, 1); });
  }

  void apply_lengths(const ApplyLengths& a) override {
    for (int row = 0; row < a.rows; ++row) a.apply(row, 0, 1);
  }

  void attention_probabilities(const AttentionProbabilities& w) override {
    const Attend& a = w.attention;
    with_type(a.cache.dtype, [&](auto type) {
      const auto* keys = static_cast<const decltype(type)*>(a.cache.keys.data);
      const auto key_at = [&](int64_t index) { return widen(keys[index]); };
      for_rows(a.rows, int64_t{a.heads} * a.cache.head_size * a.visible.max_keys, [&](int row) {
        for (int h = 0; h < a.heads; ++h) head_probabilities(w, row, h, key_at, OneThread{});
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
    // An item is a tensor's whole sample, or one of its checksums. The work is a typical figure:
    // one of the 64 parts of a 512 x 512 matrix has 4,096 elements, and a sample's cache misses
    // take about as long.
    const int step = a.whole ? 1 : kFingerprintSize;
    for_rows(a.count * kFingerprintSize / step, 4096, [&](int item) {
      for (int at = item * step; at < (item + 1) * step; ++at) {
        a.out[at] = a.partial_sum(at / kFingerprintSize, at % kFingerprintSize, 0, 1);
      }
    });
  }

  // A beam with nothing to compute gets no row.
  int schedule(const SearchBatch& batch) override {
    int rows = 0;
    for (int b = 0; b < batch.count; ++b) {
      const Search s = batch[b];
      for (int beam = 0; beam < s.options.beams; ++beam) {
        s.row_of[beam] = -1;
        if (needs_row(s, beam)) fill_row(s, beam, rows++);
      }
    }
    return rows;
  }

  void process_logits(Processor processor, const SearchBatch& batch, Rows logits,
                      int rows) override {
    for_rows(rows, batch.work_of(processor),
             [&](int row) { process_row(processor, batch, row, logits[row], OneThread{}); });
  }

  void set_floors(const SearchBatch& batch) override {
    for (int b = 0; b < batch.count; ++b) set_sentence_floors(batch[b], OneThread{});
  }

  void advance(const SearchBatch& batch) override {
    for (int b = 0; b < batch.count; ++b) advance_sentence(batch[b], OneThread{});
  }

  // From 48 tokens on, a pass is bound by arithmetic. A small model gets about half a second of it.
  int tokens_per_pass(int64_t weights) const override {
    return std::clamp<int64_t>(60'000'000'000 / (weights + 1), 48, 512);
  }

  // The arithmetic of six tokens with AVX-512, or of four without, takes about as long as reading
  // the weights from memory. Six rows are also one tile: eight take nearly twice as long.
  int max_draft_tokens() const override {
    const int tokens = set_.name.starts_with("avx512") ? 6 : 4;
    return std::min(size_from_environment("PADDLE_FAST_TOKENS_PER_STEP", tokens),
                    kMostTokensPerStep) -
           1;
  }

  void clear(void* memory, int64_t bytes) override { std::memset(memory, 0, bytes); }

  void copy_to_device(void* to, const void* from, int64_t bytes) override {
    std::memcpy(to, from, bytes);
  }

  void copy_to_host(void* to, const void* from, int64_t bytes) override {
    std::memcpy(to, from, bytes);
  }

 private:
  template <class Body>
  void for_rows(int rows, int64_t work_per_row, const Body& body) {
    parallel_for(workspace_.threads_for(rows * work_per_row), rows,
                 [&](int row, int) { body(row); });
  }

  const InstructionSet& set_;
  Workspace workspace_;
  WeightForecast forecast_;
  std::vector<float> gathered_;
};

}  // namespace
}  // namespace pf::cpu

namespace pf {

std::unique_ptr<Backend> make_cpu_backend(Allocator& allocator, int threads) {
  return std::make_unique<cpu::CpuBackend>(allocator, threads);
}

}  // namespace pf
