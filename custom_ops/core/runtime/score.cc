// pf_score: the log-probabilities of given targets, all their positions at once.
#include <algorithm>
#include <cmath>

#include "core/cache/layouts.h"
#include "core/cache/views.h"
#include "core/runtime/encoding.h"

namespace pf {
namespace {

struct Targets {
  int per_sentence, width;
  std::vector<int64_t> ids;     // [B, per_sentence, width]
  std::vector<int32_t> length;  // [B * per_sentence]
  int longest = 0;              // The most tokens that the decoder reads for one target.
  int64_t total = 0;            // The tokens that it reads for all the targets.
};

Targets read_targets(const Job& job, const Sources& sources, const Stack& decoder) {
  const Tensor& tensor = job.request().tensor("target", job.inputs);
  require_shape("the target", tensor, {sources.sentences(), kAny, kAny});
  Targets t;
  t.per_sentence = checked_size("the number of targets", {tensor.shape[1]});
  t.width = checked_size("the target length", {tensor.shape[2]});
  const int count = checked_size("the number of targets", {sources.sentences(), t.per_sentence});
  checked_size("targets x length", {count, t.width});
  t.ids = job.backend.download_integers("the target", tensor);
  for (int i = 0; i < count; ++i) {
    const int b = i / t.per_sentence;
    const int64_t* ids = t.ids.data() + i * t.width;
    int length = t.width;
    while (length > 0 && ids[length - 1] == -1) --length;
    Limit::output().check(length, "a target of row ", b, " has ", length, " tokens");
    for (int j = 0; j < length; ++j) require_token(ids[j], decoder.vocabulary(), "target", b, j);
    const int read = length == 0 ? 0 : sources.prompt(b).size - 1 + length;
    const int needed = length == 0 ? 0 : sources.continuation(b).next_position - 1 + length;
    require(needed <= decoder.embedding->max_positions, "a target of row ", b, " needs ", needed,
            " positions; the model has ", decoder.embedding->max_positions);
    t.length.push_back(length);
    t.longest = std::max(t.longest, read);
    t.total += read;
  }
  return t;
}

// The zeroed output [layers, B, K, heads, T, S]. It has no layers unless the request asks for it.
struct Attentions {
  float* data;
  int64_t layer_stride;
  int heads;
};

Attentions allocate_attentions(Backend& backend, const Stack& decoder, const Sources& sources,
                               const Targets& t, bool wanted) {
  int layers = 0, heads = 0;
  for (const Attention* a : decoder.attentions()) {
    if (!a->cross || !wanted) continue;
    require(layers++ == 0 || a->heads == heads, "the cross-attentions differ in their heads");
    heads = a->heads;
  }
  require(layers > 0 || !wanted, "the model has no cross-attention");
  const int batch = sources.sentences();
  const int rows = checked_size("the attentions", {batch, t.per_sentence, heads, t.width});
  void* data = backend.allocate(
      1, tensor_like(PF_FLOAT32, {layers, batch, t.per_sentence, heads, t.width, sources.width}));
  const int64_t bytes = product({layers, rows, sources.width, sizeof(float)});
  if (bytes > 0) backend.clear(data, bytes);
  return {.data = static_cast<float*>(data),
          .layer_stride = int64_t{rows} * sources.width,
          .heads = heads};
}

// Collects the targets' tokens, and runs the decoder whenever they fill a pass.
class Scorer {
 public:
  Scorer(Backend& backend, const std::vector<Stack>& stacks, const Sources& sources,
         const Targets& targets, Attentions attentions, std::vector<float>& results)
      : backend_(backend),
        decoder_(stacks.back()),
        sources_(sources),
        targets_(targets),
        attentions_(attentions),
        results_(results),
        vocabulary_(stacks.back().vocabulary()),
        most_(std::max<int>(
            std::min<int64_t>(stacks.back().tokens_per_pass(backend), targets.total),
            *std::max_element(sources.bidirectional.begin(), sources.bidirectional.end()))),
        capacity_(std::max(most_, targets.longest)),
        logit_rows_(std::min(most_, std::max(kLogitFloats / vocabulary_, 24))),
        runner_(backend, stacks.back(), most_),
        vectors_(sources.has_embedded_prompts() ? sources.as_float32(backend) : nullptr) {
    memory_ = backend.block_for([&](Arena& arena) { lay_out(arena); });
    pass_.self.max_keys = targets.longest;
    pass_.memory.max_keys = sources.width;
    pass_.self.is_prefill = pass_.memory.is_prefill = true;
    if (sources.kind == Sources::Kind::kPrompts) return;
    fill_from_sources(backend, stacks, sources, pass_.caches);
  }

  void add_target(int i) {
    const int b = i / targets_.per_sentence;
    const auto [prompt, given] = sources_.prompt(b);
    const int64_t* ids = targets_.ids.data() + i * targets_.width;
    const int count = given - 1 + targets_.length[i];
    // A scored target's keys are not needed again, so the caches start over with the next pass. A
    // target that is longer than a pass thus has them to itself, as a ring requires.
    if (used_ + count > most_) {
      flush();
      used_ = 0;
    }
    for (int t = 0; t < count; ++t) {
      if (const int whole = sources_.starts_block(b, t); whole > 0) {
        if (table_.size() + whole > most_) flush();
        pass_.micro_batch_starts.push_back(table_.size());
      }
      const int32_t id = t < given ? prompt[t] : ids[t - given];
      // Attentions are reported for a generation, where each token reaches the experts in a step of
      // its own, and so never queues for their capacity.
      const int queue_position = attentions_.heads > 0 ? 0 : t;
      table_.add({.id = id,
                  .index = t,
                  .place = sources_.place(b, t),
                  .sequence = used_,
                  .visible = sources_.visible(b, t),
                  .memory_sequence = sources_.memory_start(b),
                  .memory_visible = sources_.memory_length(b),
                  .queue_position = queue_position});
      const int predicted = t + 1 - given;
      result_at_.push_back(predicted < 0 ? -1 : i * targets_.width + predicted);
    }
    used_ += count;
  }

  void flush() {
    if (table_.size() == 0) return;
    const int rows = table_.size(), width = targets_.width;
    std::vector<int32_t> columns(2 * rows);  // The predicted ids, then the attentions' rows.
    for (int r = 0; r < rows; ++r) {
      const int at = std::max(result_at_[r], 0);
      columns[r] = targets_.ids[at];
      columns[rows + r] = at / width * attentions_.heads * width + at % width;
    }
    backend_.upload(columns_, columns);
    float* layer = attentions_.data;
    const auto watch = [&](const Attend& attend) {
      backend_.attention_probabilities({.attention = attend,
                                        .probabilities = {layer, sources_.width},
                                        .first_row = columns_ + rows,
                                        .head_stride = width});
      layer += attentions_.layer_stride;
    };
    pass_.on_cross_attention = nullptr;
    if (attentions_.heads > 0) pass_.on_cross_attention = watch;
    runner_.embed(table_.upload(backend_, pass_), pass_, vectors_);
    runner_.run(pass_);
    pass_.micro_batch_starts.clear();

    // A prompt's tokens predict nothing, and get no logits.
    for (int first = 0, last = 0; first < rows; first = std::max(last, first + 1)) {
      last = first;
      while (last < rows && last - first < logit_rows_ && result_at_[last] >= 0) ++last;
      if (last > first) score_rows(first, last - first);
    }
    result_at_.clear();
  }

 private:
  static constexpr int kLogitFloats = 8 << 20;

  void lay_out(Arena& arena) {
    pass_.caches.clear();
    const int memory_rows = sources_.memory_start(sources_.sentences());
    for (const Attention* a : decoder_.attentions()) {
      pass_.caches.push_back(a->cross ? lay_out_packed_cache(*a, memory_rows, arena)
                                      : lay_out_self_cache(*a, capacity_, most_, arena));
    }
    logits_.stride = round_up(vocabulary_, kPanel);
    logits_.data = arena.take<float>({logit_rows_, logits_.stride});
    columns_ = arena.take<int32_t>({2, most_});
    found_ = arena.take<float>({2, logit_rows_});
  }

  void score_rows(int first, int rows) {
    const TopK top{.logits = logits_,
                   .rows = rows,
                   .vocabulary = vocabulary_,
                   .count = 0,
                   .ids = nullptr,
                   .values = nullptr,
                   .log_sum_exp = found_,
                   .wanted = columns_ + first,
                   .picked = found_ + rows};
    runner_.project(first, rows, logits_, &top);
    const std::vector<float> found = backend_.download(found_, 2 * rows);
    for (int r = 0; r < rows; ++r) {
      if (!std::isfinite(found[r])) {
        fail(PF_NOT_FINITE, "the logits are NaN or infinite: a weight or an input is not finite",
             decoder_.cache_advice());
      }
      results_[result_at_[first + r]] = found[rows + r] - found[r];
    }
  }

  Backend& backend_;
  const Stack& decoder_;
  const Sources& sources_;
  const Targets& targets_;
  const Attentions attentions_;
  std::vector<float>& results_;
  const int vocabulary_, most_, capacity_, logit_rows_;
  StackRunner runner_;
  PassTable table_;
  const float* const vectors_;
  Buffer memory_;
  Pass pass_;
  Rows logits_;
  int32_t* columns_ = nullptr;
  float* found_ = nullptr;
  int used_ = 0;                    // The slots in use in the self-attention caches.
  std::vector<int32_t> result_at_;  // Each listed token's index in `results_`, or -1.
};

}  // namespace

void score(const Job& job) {
  Backend& backend = job.backend;
  const std::vector<Stack> stacks = read_model(job.call, backend);
  const Sources sources = read_sources(job, stacks);
  const Targets targets = read_targets(job, sources, stacks.back());
  const bool with_attentions = job.request().flag("attentions");
  job.require_all_read();

  const Attentions attentions =
      allocate_attentions(backend, stacks.back(), sources, targets, with_attentions);
  std::vector<float> results(targets.ids.size());
  if (targets.total > 0) {
    Scorer scorer(backend, stacks, sources, targets, attentions, results);
    for (size_t i = 0; i < targets.length.size(); ++i) {
      if (targets.length[i] > 0) scorer.add_target(static_cast<int>(i));
    }
    scorer.flush();
  }
  backend.write_output(
      0, tensor_like(PF_FLOAT32, {sources.sentences(), targets.per_sentence, targets.width}),
      results);
}

}  // namespace pf
