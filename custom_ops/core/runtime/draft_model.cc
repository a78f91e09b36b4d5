#include "core/runtime/draft_model.h"

#include <chrono>
#include <cmath>

#include "core/runtime/prefill.h"
#include "core/search/select.h"

namespace pf {
namespace {

using Clock = std::chrono::steady_clock;

// A smaller model reads only the end of a prompt. That bounds what it adds to a long prompt, and to
// each turn of a conversation, whose caches it has no part in.
constexpr int kPromptTail = 512;
// It reads that in passes of so many tokens, once a token has been made for every kReadPerToken of
// them. Reading those costs about half a step, so a short reply loses little.
constexpr int kReadPerPass = 128, kReadPerToken = 16;

// How many tokens a smaller model's caches hold.
int capacity_of(const GenerationRequest& r) {
  const int needed = std::min(r.options.max_length, kPromptTail + r.options.max_new_tokens);
  return std::min(needed, r.draft_model.back().embedding->max_positions);
}

// Whether a smaller model can take the sources. Embeddings mean nothing to its encoder.
bool can_read(const std::vector<Stack>& stacks, const Sources& sources) {
  return sources.kind != Sources::Kind::kToEncode ||
         (!sources.floats && sources.length[0] <= stacks[0].embedding->max_positions);
}

// The copy and the smaller model differ in which tokens they must read, and where those go.
class RunAhead final : public DraftSource {
 public:
  RunAhead(Backend& backend, const GenerationRequest& r, const DraftState& state,
           const std::vector<KeyValues>& caches)
      : backend_(backend),
        request_(r),
        is_copy_(r.decoder_copy.has_value()),
        budget_(state.progress->budget),
        cached_(state.progress->cached),
        processors_(r.options, r.sentences),
        runner_(backend, is_copy_ ? r.decoder_copy->stack : r.draft_model.back(),
                is_copy_ ? 1 : kReadPerPass),
        table_(is_copy_ ? 1 : kReadPerPass) {
    const int64_t stride = round_up(r.options.vocabulary, kPanel);
    logits_ = {backend.temporary<float>(stride), stride};
    pass_.caches = is_copy_ ? caches : state.caches;
    pass_.self.max_keys = r.options.max_length;
    pass_.memory.max_keys = std::max(r.sources.width, r.sources.capacity);
  }

  Sources::Tokens propose(const Search& s, int most) override {
    const Sentence& sentence = s.sentence[0];
    last_ = sentence.prompt_length - 1 + sentence.step;
    probabilities_.clear();
    drafted_ = 0;
    if (!is_copy_) most = std::min(most, capacity_of(request_) - (last_ - first_read(sentence)));
    const bool drafts = budget_.begin_step() && most > 0 && (is_copy_ || catch_up(s));
    started_ = Clock::now();
    if (drafts) search_ahead(s, most);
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
    return is_copy_ ? 0 : std::max(sentence.first_seen, sentence.prompt_length - kPromptTail);
  }

  // Runs the stack on the tokens [from, to) of the history.
  void read(const Search& s, int from, int to) {
    const Sentence& sentence = s.sentence[0];
    for (int t = from; t < to; ++t) {
      const int slot = t - first_read(sentence);
      table_.add({.id = s.history[t],
                  .slot = slot,
                  .place = is_copy_ ? request_.sources.place(0, t) : Place{.position = slot},
                  .visible = slot + 1,
                  .memory_sequence = sentence.memory_start,
                  .memory_visible = sentence.memory_length});
    }
    runner_.embed(table_.upload(backend_, pass_), pass_);
    runner_.run(pass_);
  }

  // Brings a smaller model's caches up to the token before the last, unless it is too early.
  bool catch_up(const Search& s) {
    const Sentence& sentence = s.sentence[0];
    if (cached_ == 0) {
      if (sentence.step * kReadPerToken < last_ - first_read(sentence)) return false;
      if (request_.sources.kind != Sources::Kind::kPrompts) encode();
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
    Sources plain = request_.sources;  // The given places were checked for the other model only.
    for (size_t t = 0; t < plain.places.size(); ++t) plain.places[t] = {.position = int(t)};
    fill_from_sources(backend_, request_.draft_model, plain, {0}, pass_.caches);
  }

  // Computes the logits after the last token that was read.
  void project() {
    if (!is_copy_ || !request_.decoder_copy->sketch) {
      return runner_.project(pass_.tokens - 1, 1, logits_);
    }
    const Head& head = *request_.decoder_copy->stack.head;
    runner_.finish(1, runner_.hidden());
    backend_.shortlist({.x = runner_.hidden().data,
                        .y = logits_.data,
                        .sketch = *request_.decoder_copy->sketch,
                        .bias = head.projection.bias,
                        .scale = head.scale,
                        .cap = head.cap});
  }

  // Takes a copy of the search some steps on, so that drafts obey the same penalties and draw the
  // same random numbers. It leaves them past the end of the history, where nothing else reads.
  void search_ahead(const Search& s, int most) {
    Progress progress = *s.progress;
    Sentence sentence = s.sentence[0];
    Hypothesis live = s.live[0];
    Search ahead = s;
    ahead.progress = &progress;
    ahead.sentence = &sentence;
    ahead.live = &live;
    ahead.options.rule = BeamRule::kV1;  // The other rules would add to the finished hypotheses.
    ahead.options.candidates = 1;
    float reach = 1;
    do {
      const int t = last_ + drafted_++;
      read(s, is_copy_ || t > last_ ? t : cached_, t + 1);
      project();
      select_tokens(backend_, ahead, processors_, logits_, backend_.schedule(ahead));
      backend_.advance(ahead);
      if (sentence.done) break;  // No token follows this one, so it needs no row.
      reach *= budget_.chance(probabilities_.emplace_back(std::exp(live.log_probability)));
    } while (drafted_ < most && budget_.pays(reach));
  }

  Backend& backend_;
  const GenerationRequest& request_;
  const bool is_copy_;
  DraftBudget& budget_;
  int32_t& cached_;
  const Processors processors_;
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

DraftState lay_out_draft_state(const GenerationRequest& r, Arena& arena) {
  DraftState state{.progress = arena.take<DraftState::Progress>({1}), .caches = {}};
  if (r.draft_model.empty()) return state;
  for (const Attention* a : r.draft_model.back().attentions()) {
    state.caches.push_back(a->cross ? lay_out_packed_cache(*a, r.sources.memory_start(1), arena)
                                    : lay_out_self_cache(*a, 1, capacity_of(r), false, arena));
  }
  return state;
}

std::unique_ptr<DraftSource> run_ahead(Backend& backend, const GenerationRequest& r,
                                       const DraftState& state,
                                       const std::vector<KeyValues>& caches) {
  if (!r.decoder_copy && (r.draft_model.empty() || !can_read(r.draft_model, r.sources))) return {};
  return std::make_unique<RunAhead>(backend, r, state, caches);
}

}  // namespace pf
