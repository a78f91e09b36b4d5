// The temperature, the penalties and the bans, which change a row's logits in place.
#pragma once

#include "core/search/constraints.h"

namespace pf {

// Bans the last token of each word whose other tokens end the history of `seen` tokens.
template <class ThreadGroup>
PF_SHARED void ban_words(const Search& s, Words list, const int32_t* history, int seen,
                         float* logits, ThreadGroup group) {
  int index = 0;
  for (int at = list.first; at < list.last; at += 1 + s.words[at], ++index) {
    const int context = s.words[at] - 1;
    const int32_t* word = s.words + at + 1;
    if (index % group.size == group.rank && (context == 0 || context < seen) &&
        same_tokens(word, history + seen - context, context)) {
      logits[word[context]] = -kInfinity;
    }
  }
}

template <class ThreadGroup>
PF_SHARED void penalise_row(const Search& s, int row, float* logits, ThreadGroup group) {
  const int beam = s.beam_of(row), step = s.progress->step;
  const SentenceOptions& own = s.own;
  const Sentence& sentence = s.sentence;
  const int seen = s.rows.visible[row] - sentence.first_seen;  // The prompt's ids count too.
  const int32_t* history = s.history_of(beam) + sentence.first_seen;

  if (own.has_penalties()) {
    // All logits are read before any is written, so that a repeated token is penalised once.
    const float origin = s.options.processes_log_probabilities() ? s.log_sum_exp[row] : 0;
    float* penalised = s.penalised + int64_t{beam} * s.max_length();
    const int count = seen + (own.penalised_id >= 0);
    const auto token = [&](int i) { return i < seen ? history[i] : own.penalised_id; };
    for (int i = group.rank; i < count; i += group.size) {
      const float x = logits[token(i)] - origin;
      const float scaled = x < 0 ? x * own.repetition_penalty : x / own.repetition_penalty;
      penalised[i] = scaled - own.presence_penalty + origin;
    }
    group.sync();
    for (int i = group.rank; i < count; i += group.size) logits[token(i)] = penalised[i];
    group.sync();
  }

  if (const int context = own.no_repeat_ngram_size - 1; context >= 0) {
    for (int i = group.rank; i + context < seen; i += group.size) {
      if (same_tokens(history + i, history + seen - context, context)) {
        logits[history[i + context]] = -kInfinity;
      }
    }
  }

  ban_words(s, own.bad_words, history, seen, logits, group);
  if (step == own.opening()) ban_words(s, own.first_bad_words, history, seen, logits, group);

  if (step < own.min_new_tokens) {
    const Words ends = s.options.end_ids;
    for (int at = ends.first + 2 * group.rank; at < ends.last; at += 2 * group.size) {
      logits[s.words[at + 1]] = -kInfinity;
    }
  }
}

template <class ThreadGroup>
PF_SHARED void process_row(Processor processor, const SearchBatch& batch, int row, float* logits,
                           ThreadGroup group) {
  const int sequence = batch.step.rows.sequence[row];
  if (sequence < 0) return;
  const Search s = batch[(sequence - batch.first_sequence) / batch.options.beams];
  if (processor == Processor::kPenalties) return penalise_row(s, row, logits, group);
  if (processor == Processor::kForcedWords) return match_forced_words(s, row, logits, group);
  const float temperature = s.rows.draw[row].temperature;
  for (int i = group.rank; i < s.options.vocabulary; i += group.size) logits[i] /= temperature;
}

}  // namespace pf
