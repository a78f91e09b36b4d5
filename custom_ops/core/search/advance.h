// The end of a step: a sentence's best candidates become its next beams, or finish.
#pragma once

#include "core/search/candidates.h"
#include "core/search/constraints.h"
#include "core/search/stopping.h"

namespace pf {

// Keeps the K best finished hypotheses of a sentence. The heap finds the worst without a scan.
PF_SHARED void add_finished(const Search& s, const Hypothesis& added) {
  const int size = s.options.beams;
  Hypothesis* finished = s.finished;
  uint64_t* heap = s.finished_heap;
  const bool full = s.progress->finished == size;
  const int index = full ? index_of(heap[0]) : s.progress->finished++;
  if (full && !(added.score > finished[index].score)) return;
  finished[index] = added;

  const uint64_t key = sort_key(added.score, index);
  int at = full ? 0 : index;
  for (; at > 0 && key < heap[(at - 1) / 2]; at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
  for (int child = 1; full && child < size; at = child, child = 2 * at + 1) {
    if (child + 1 < size && heap[child + 1] < heap[child]) ++child;
    if (key < heap[child]) break;
    heap[at] = heap[child];
  }
  heap[at] = key;
}

// Whether the rule lets the sentence stop early, given the best score that is still live, and the
// best of all the step's candidates.
PF_SHARED bool can_stop_early(const Search& s, float best_live, float best) {
  const SearchOptions& o = s.options;
  const SentenceOptions& own = s.own;
  const Progress& progress = *s.progress;
  const bool v2 = o.rule == BeamRule::kV2;
  // Live hypotheses fill the ranks that v2 leaves empty, and they may lack a forced word.
  if (progress.finished < (!v2 ? o.beams : own.forced_words > 0 ? o.returned : 1)) return false;
  const float worst = s.finished[index_of(s.finished_heap[0])].score;
  if (v2) return worst > best_live / length_divisor(o, own, own.max_new_tokens);
  if (o.early_stopping == EarlyStopping::kWhenFull) return true;
  if (o.rule == BeamRule::kPaddleNlp)
    return worst >= best / length_divisor(o, own, progress.step - 1);
  const bool longest = o.early_stopping == EarlyStopping::kNever && own.length_penalty > 0;
  return worst >= best_live / length_divisor(o, own, longest ? own.max_new_tokens : progress.step);
}

// Makes each of the best candidates a live beam or a finished hypothesis, as the rule says.
PF_SHARED void assign_candidates(const Search& s) {
  const SearchOptions& o = s.options;
  const SentenceOptions& own = s.own;
  Progress& progress = *s.progress;
  Hypothesis* live = s.live;
  const bool at_limit = ++progress.step >= own.max_new_tokens;
  const bool hugging_face = o.rule == BeamRule::kHuggingFace;
  const bool paddlenlp = o.rule == BeamRule::kPaddleNlp;
  const auto finish = [&](Hypothesis h) {
    const int length = h.length - (paddlenlp && h.ended);
    h.score = h.score / length_divisor(o, own, length) + diversity_term(o, own, h.token_rank);
    add_finished(s, h);
  };

  // In v1 a score only falls, unless an option rewards tokens. So a candidate behind as many ended
  // ones as are wanted can neither be returned nor displace one that is, and it takes no beam. That
  // saves the last steps.
  const bool prunes =
      o.rule == BeamRule::kV1 && own.diversity_rate == 0 && own.presence_penalty >= 0;
  int kept = 0, ended = 0;
  float best_live = -kInfinity, best = -kInfinity;
  for (int rank = 0; rank < o.candidates; ++rank) {
    const Hypothesis h = s.best[rank];
    if (h.parent < 0 || (prunes && ended == o.returned)) break;
    best = fmaxf(best, h.score);
    if (o.rule == BeamRule::kV1 || !(h.ended || (hugging_face && at_limit))) {
      if (kept == o.beams) continue;
      live[kept++] = h;
      ended += h.ended;
      if (!h.ended) best_live = fmaxf(best_live, h.score);
    } else if (o.rule == BeamRule::kV2 || rank < o.beams || own.forced_words > 0) {
      finish(h);
    }
  }
  if (kept + progress.finished == 0) progress.not_finite = 1;  // Every token was banned.
  const bool early = can_stop_early(s, best_live, best);
  for (int k = 0; paddlenlp && at_limit && !early && k < kept; ++k) finish(live[k]);
  while (kept < o.beams) live[kept++] = {};
  progress.done = at_limit || best_live == -kInfinity || early;
}

// Gives each new hypothesis its parent's tokens and slots. Nothing moves in the cache itself.
template <class ThreadGroup>
PF_SHARED void inherit_histories(const Search& s, ThreadGroup group) {
  const int beams = s.options.beams, step = s.progress->step - 1;
  // A lone beam is its own parent, so it needs only its new token.
  const int from = beams == 1 && s.finished[0].parent < 0 ? step : 0;
  // One thread handles token t of every beam, so it need not wait between reading and writing.
  for (int t = from + group.rank; t <= step; t += group.size) {
    const auto entry_of = [&](const Hypothesis& h) {
      if (t < step) return s.entry(h.parent, t);
      const int slot = s.slots_of(h.parent)[s.sentence.prompt_length + t - 1];
      return TokenEntry{h.token, h.log_probability, slot};
    };
    for (int beam = 0; beam < beams; ++beam) {
      const int64_t at = s.token_index(beam, t);
      if (s.finished[beam].parent >= 0) s.finished_tokens[at] = entry_of(s.finished[beam]);
      if (s.live[beam].parent >= 0) s.inherited[at] = entry_of(s.live[beam]);
    }
    for (int beam = 0; beam < beams; ++beam) {
      if (s.live[beam].parent >= 0) s.set_entry(beam, t, s.inherited[s.token_index(beam, t)]);
    }
  }
  group.sync();
  for (int i = group.rank; i < beams; i += group.size) s.finished[i].parent = -1;
}

// Takes a sentence one step on, from the top tokens of its rows.
template <class ThreadGroup>
PF_SHARED void advance_sentence(const Search& s, ThreadGroup group) {
  if (s.progress->done) return;

  const Candidates candidates(s, s.options.candidates);
  const int count = candidates.sort(group);
  for (int rank = group.rank; rank < s.options.candidates; rank += group.size) {
    s.best[rank] = with_end(s, candidates.at_rank(rank, count));
  }
  group.sync();
  if (s.own.forced_words > 0) BeamAllocation(s, candidates).run(group);

  if (group.rank == 0) {
    assign_candidates(s);
    if (s.progress->done) group.add(s.running, -1);
  }
  group.sync();
  inherit_histories(s, group);
}

}  // namespace pf
