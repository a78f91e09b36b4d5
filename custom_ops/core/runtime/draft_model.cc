#include "core/runtime/draft_model.h"

#include <chrono>
#include <cmath>

#include "core/cache/layouts.h"
#include "core/runtime/draft_budget.h"
#include "core/runtime/encoding.h"
#include "core/search/select.h"

namespace pf {
namespace {

// A smaller model reads only the end of a prompt. That bounds what it adds to a long prompt, and to
// each turn of a conversation, whose caches it has no part in.
constexpr int kPromptTail = 512;
// It reads that in passes of so many tokens, once a token has been made for every kReadPerToken of
// them. Reading those costs about half a step, so a short reply loses little.
constexpr int kReadPerPass = 128, kReadPerToken = 16;

// Whether a smaller model can take the sources. Embeddings mean nothing to its encoder.
bool can_read(const std::vector<Stack>& stacks, const Sources& sources) {
  return sources.kind != Sources::Kind::kToEncode ||
         (!sources.floats && sources.length[0] <= stacks[0].embedding->max_positions);
}

// The copy and the smaller model differ in which tokens they must read, and where those go.
class RunAhead final : public DraftSource {
 public:
  RunAhead(Backend& backend, const Row& row, const DecoderCopy* copy,
           const std::vector<Stack>& smaller)
      : backend_(backend),
        sources_(row.request.sources),
        copy_(copy),
        smaller_(smaller),
        runner_(backend, copy ? copy->stack : smaller.back(), copy ? 1 : kReadPerPass) {
    const Search& s = row.search;
    if (!copy) {
      const int needed = std::min(s.max_length(), kPromptTail + s.own.max_new_tokens);
      capacity_ = std::min(needed, smaller.back().embedding->max_positions);
    }
    pass_.self.max_keys = s.max_length();
    pass_.memory.max_keys = sources_.width;
    memory_ = backend.block_for([&](Arena& arena) {
      logits_.stride = round_up(s.options.vocabulary, kPanel);
      logits_.data = arena.take<float>({logits_.stride});
      if (copy) return;
      pass_.caches.clear();
      for (const Attention* a : smaller.back().attentions()) {
        pass_.caches.push_back(a->cross ? lay_out_packed_cache(*a, sources_.memory_start(1), arena)
                                        : lay_out_self_cache(*a, capacity_, kReadPerPass, arena));
      }
    });
  }

  Sources::Tokens propose(const SearchBatch& batch, const Pass& step, int most) override {
    const Search& s = batch.searches[0];
    last_ = s.sentence.prompt_length - 1 + s.progress->step;
    probabilities_.clear();
    drafted_ = 0;
    if (copy_) {
      pass_.caches = step.caches;
      pass_.self.slots = step.self.slots;
      pass_.sequence_vectors = step.sequence_vectors;
    } else {
      most = std::min(most, capacity_ - (last_ - first_read(s.sentence)));
    }
    const bool drafts = budget_.begin_step() && most > 0 && (copy_ || catch_up(s));
    started_ = Clock::now();
    if (drafts) search_ahead(batch, most);
    proposed_ = Clock::now();
    return {s.history + last_ + 1, static_cast<int>(probabilities_.size())};
  }

  void verified(int accepted) override {
    const int count = static_cast<int>(probabilities_.size());
    for (int i = 0; i < count && i <= accepted; ++i) {
      budget_.record_draft(probabilities_[i], i < accepted);
    }
    if (drafted_ > 0) cached_ = last_ + std::min(drafted_, accepted + 1);
    using Seconds = std::chrono::duration<float>;
    budget_.end_step(drafted_, Seconds(proposed_ - started_).count(),
                     Seconds(Clock::now() - proposed_).count());
  }

 private:
  // The first token of the history that the model reads. It lies in slot 0.
  int first_read(const Sentence& sentence) const {
    return copy_ ? 0 : std::max(sentence.first_seen, sentence.prompt_length - kPromptTail);
  }

  // Runs the stack on the tokens [from, to) of the history.
  void read(const Search& s, int from, int to) {
    const Sentence& sentence = s.sentence;
    for (int t = from; t < to; ++t) {
      const int index = t - first_read(sentence);
      table_.add({.id = s.history[t],
                  .index = index,
                  .place = copy_ ? sources_.place(0, t) : Place{.position = index},
                  .visible = index + 1,
                  .memory_sequence = copy_ ? sentence.memory_block : 0,
                  .memory_visible = sentence.memory_length});
    }
    runner_.embed(table_.upload(backend_, pass_), pass_);
    runner_.run(pass_);
  }

  // Brings a smaller model's caches up to the token before the last, unless it is too early.
  bool catch_up(const Search& s) {
    const Sentence& sentence = s.sentence;
    if (cached_ == 0) {
      if (s.progress->step * kReadPerToken < last_ - first_read(sentence)) return false;
      if (sources_.kind != Sources::Kind::kPrompts) encode();
      cached_ = first_read(sentence);
    }
    // The last two can go with the first draft, as they do after every step that chose all.
    while (cached_ < last_ - 1) {
      const int to = std::min(cached_ + kReadPerPass, last_);
      read(s, cached_, to);
      cached_ = to;
    }
    return true;
  }

  void encode() {
    Sources plain = sources_;  // The given places were checked for the other model only.
    for (size_t t = 0; t < plain.places.size(); ++t) plain.places[t] = {.position = int(t)};
    fill_from_sources(backend_, smaller_, plain, pass_.caches);
  }

  // Computes the logits after the last token that was read.
  void project() {
    if (!copy_ || !copy_->sketch) {
      return runner_.project(pass_.tokens - 1, 1, logits_);
    }
    const Head& head = *copy_->stack.head;
    runner_.finish(1, runner_.hidden());
    backend_.shortlist({.x = runner_.hidden().data,
                        .y = logits_.data,
                        .sketch = *copy_->sketch,
                        .bias = head.projection.bias,
                        .scale = head.scale,
                        .cap = head.cap});
  }

  // Takes a copy of the search some steps on, so that drafts obey the same penalties and draw the
  // same random numbers. It leaves them past the end of the history, where nothing else reads.
  void search_ahead(SearchBatch batch, int most) {
    const Search& s = batch.searches[0];
    Progress progress = *s.progress;
    Hypothesis live = s.live[0];
    int32_t running = 1;
    Search ahead = s;
    ahead.progress = &progress;
    ahead.live = &live;
    ahead.options.rule = BeamRule::kV1;  // The other rules would add to the finished hypotheses.
    ahead.options.candidates = 1;
    batch.searches = &ahead;
    batch.options = ahead.options;
    batch.step.running = &running;
    float reach = 1;
    do {
      const int t = last_ + drafted_++;
      read(s, copy_ || t > last_ ? t : cached_, t + 1);
      project();
      select_tokens(backend_, batch, logits_, backend_.schedule(batch));
      backend_.advance(batch);
      if (progress.done) break;  // No token follows this one, so it needs no row.
      reach *= budget_.chance(probabilities_.emplace_back(std::exp(live.log_probability)));
    } while (drafted_ < most && budget_.pays(reach));
  }

  Backend& backend_;
  const Sources& sources_;
  const DecoderCopy* const copy_;  // Null for a smaller model.
  const std::vector<Stack>& smaller_;
  DraftBudget budget_;
  // A smaller model's caches have room for so many tokens, and hold the history up to `cached_`.
  int capacity_ = 0, cached_ = 0;
  Buffer memory_;
  StackRunner runner_;
  PassTable table_;
  Pass pass_;
  Rows logits_;

  // These describe the step in progress.
  int last_ = 0;     // The index of the history's last token.
  int drafted_ = 0;  // How many tokens the model has made. The last may not be proposed.
  std::vector<float> probabilities_;  // The model's own, of each proposed token.
  Clock::time_point started_, proposed_;
};

}  // namespace

std::unique_ptr<DraftSource> run_ahead(Backend& backend, const Row& row,
                                       const std::optional<DecoderCopy>& copy,
                                       const std::vector<Stack>& smaller) {
  if (!copy && (smaller.empty() || !can_read(smaller, row.request.sources))) return {};
  return std::make_unique<RunAhead>(backend, row, copy ? &*copy : nullptr, smaller);
}

}  // namespace pf
