// The rules of search, written once for every back end.
//
// A Team is the set of threads that share one row or sentence: `rank` and `size`, `sync()`, which
// also makes their writes visible to each other, and `count_down(counter)`, safe between teams.
// It is one thread on the CPU and one block on a GPU.
#pragma once

#include <math.h>

#include "core/search.h"

namespace pf {

// SplitMix64's output function.
PF_SHARED uint64_t mix_bits(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebull;
  return x ^ (x >> 31);
}

// The n-th random word of a seed's stream. Being a pure function, it needs no state on the device.
PF_SHARED uint64_t random_word(uint64_t seed, uint64_t n) {
  return mix_bits(mix_bits(seed) + (n + 1) * 0x9e3779b97f4a7c15ull);
}

PF_SHARED bool same_tokens(const int32_t* a, const int32_t* b, int count) {
  for (int i = 0; i < count; ++i) {
    if (a[i] != b[i]) return false;
  }
  return true;
}

// ---- schedule

PF_SHARED bool needs_row(const Search& s, int slot) {
  const Hypothesis& beam = s.live[slot];
  return !s.sentence[slot / s.options.beams].done && !beam.ended && beam.score > -kInfinity;
}

// Describes `slot` as `row` of the step. A slot that needs no row may still be given one: it sees
// no key, and writes a cache entry that nothing reads.
PF_SHARED void fill_row(const Search& s, int slot, int row) {
  const Sentence& sentence = s.sentence[slot / s.options.beams];
  const bool needed = needs_row(s, slot);
  const int position = sentence.done ? 0 : sentence.step;
  s.row_of[slot] = needed ? row : -1;
  s.ancestry_of(slot)[position] = slot;
  s.rows.token[row] = needed ? s.live[slot].token : s.options.start_id;
  s.rows.position[row] = position;
  s.rows.slot[row] = slot;
  s.rows.visible[row] = needed ? position + 1 : 0;
  s.rows.memory_start[row] = sentence.memory_start;
  s.rows.memory_length[row] = needed ? sentence.memory_length : 0;
  s.rows.uniform[row] = (random_word(sentence.seed, position) >> 40) * 0x1p-24f;
}

// ---- constrain

// Applies the penalties and the bans to one row's logits.
template <class Team>
PF_SHARED void constrain_row(const Search& s, int row, float* logits, Team team) {
  const SearchOptions& o = s.options;
  const int seen = s.rows.visible[row];  // The history's length, start token included.
  if (seen == 0) return;
  const int32_t* history = s.history_of(s.rows.slot[row]);

  if (o.repetition_penalty != 1 || o.presence_penalty != 0) {
    const float origin = s.edits_log_probabilities() ? s.log_sum_exp[row] : 0;
    for (int i = team.rank; i < seen; i += team.size) {
      int first = 0;
      while (history[first] != history[i]) ++first;
      if (first < i) continue;
      const float x = logits[history[i]] - origin;
      const float penalised = x < 0 ? x * o.repetition_penalty : x / o.repetition_penalty;
      logits[history[i]] = penalised - o.presence_penalty + origin;
    }
    team.sync();
  }

  if (const int context = o.no_repeat_ngram_size - 1; context >= 0) {
    for (int i = team.rank; i + context < seen; i += team.size) {
      if (same_tokens(history + i, history + seen - context, context)) {
        logits[history[i + context]] = -kInfinity;
      }
    }
  }

  int index = 0;
  for (int at = 0; at < s.bad_words.size; at += 1 + s.bad_words.data[at], ++index) {
    const int context = s.bad_words.data[at] - 1;
    const int32_t* word = s.bad_words.data + at + 1;
    if (index % team.size == team.rank && context < seen &&
        same_tokens(word, history + seen - context, context)) {
      logits[word[context]] = -kInfinity;
    }
  }

  if (seen <= o.min_new_tokens) {
    for (int i = team.rank; i < s.end_ids.size / 2; i += team.size) {
      logits[s.end_ids.data[2 * i + 1]] = -kInfinity;
    }
  }
}

// ---- advance

// Whether the `made` new tokens and then `token` end with one of the words.
PF_SHARED bool completes(Words words, const int32_t* tokens, int made, int token) {
  for (int at = 0; at < words.size; at += 1 + words.data[at]) {
    const int context = words.data[at] - 1;
    const int32_t* word = words.data + at + 1;
    if (word[context] == token && context <= made &&
        same_tokens(word, tokens + made - context, context)) {
      return true;
    }
  }
  return false;
}

PF_SHARED int forced_token(const Search& s, int b, const Sentence& sentence) {
  const SearchOptions& o = s.options;
  if (sentence.step < sentence.prefix_length) {
    return s.prefix[int64_t{b} * s.prefix_width + sentence.step];
  }
  if (sentence.step + 1 == o.max_new_tokens && o.last_id >= 0) return o.last_id;
  return sentence.step == 0 ? o.first_id : -1;
}

PF_SHARED Hypothesis no_hypothesis() { return {-kInfinity, 0, 0, 0, -1}; }

// The j-th best way for a slot to go on. A forced token is the only way, and costs nothing.
PF_SHARED Hypothesis make_offer(const Search& s, int slot, int j, int forced) {
  const Hypothesis beam = s.live[slot];
  const int row = s.row_of[slot];
  if (beam.ended && j == 0) return {beam.score, beam.length, 1, s.options.fill_id, slot};
  if (row < 0) return no_hypothesis();
  if (!(fabsf(s.log_sum_exp[row]) < kInfinity)) {
    s.progress->not_finite = 1;
    return no_hypothesis();
  }
  const int64_t at = int64_t{row} * s.options.offers + j;
  const int token = forced < 0 ? s.top_ids[at] : j == 0 ? forced : -1;
  if (token < 0) return no_hypothesis();
  const float score = beam.score + (forced < 0 ? s.top_values[at] - s.log_sum_exp[row] : 0);
  const int32_t* made = s.history_of(slot) + 1;
  const bool ended = completes(s.end_ids, made, beam.length, token) ||
                     completes(s.stop_words, made, beam.length, token);
  return {score, beam.length + 1, ended, token, slot};
}

PF_SHARED float pool_score(const SearchOptions& o, float sum, int length) {
  const float base = o.rule == BeamRule::kV2 ? (5.0f + length) / 6 : length;
  return sum / powf(base, o.length_penalty);
}

PF_SHARED int worst_of(const Hypothesis* pool, int count) {
  int worst = 0;
  for (int i = 1; i < count; ++i) {
    if (pool[i].score <= pool[worst].score) worst = i;
  }
  return worst;
}

// Whether the pool is final, given the best sum that is still live.
PF_SHARED bool pool_is_settled(const SearchOptions& o, const Sentence& sentence,
                               const Hypothesis* pool, float best_live) {
  const bool v2 = o.rule == BeamRule::kV2;
  if (sentence.pooled < (v2 ? 1 : o.beams)) return false;
  const float worst = pool[worst_of(pool, sentence.pooled)].score;
  if (v2) return worst > pool_score(o, best_live, o.max_new_tokens);
  if (o.early_stopping == EarlyStopping::kWhenFull) return true;
  const bool longest = o.early_stopping == EarlyStopping::kNever && o.length_penalty > 0;
  return worst >= pool_score(o, best_live, longest ? o.max_new_tokens : sentence.step);
}

// Deals the shortlist out to the beam slots and the pool, and returns the sentence after the step.
PF_SHARED Sentence deal(const Search& s, int b, Sentence sentence) {
  const SearchOptions& o = s.options;
  Hypothesis* live = s.live + b * o.beams;
  Hypothesis* pool = s.pool + b * o.beams;
  const bool at_limit = ++sentence.step == o.max_new_tokens;
  const bool hugging_face = o.rule == BeamRule::kHuggingFace;

  int kept = 0;
  float best_live = -kInfinity;
  for (int rank = 0; rank < o.offers; ++rank) {
    Hypothesis offer = s.shortlist[int64_t{b} * o.offers + rank];
    if (offer.parent < 0) break;
    if (o.rule == BeamRule::kV1 || !(offer.ended || (hugging_face && at_limit))) {
      if (kept == o.beams) continue;
      live[kept++] = offer;
      if (!offer.ended) best_live = fmaxf(best_live, offer.score);
    } else if (!hugging_face || rank < o.beams) {
      offer.score = pool_score(o, offer.score, offer.length);
      if (sentence.pooled < o.beams) {
        pool[sentence.pooled++] = offer;
      } else if (Hypothesis& worst = pool[worst_of(pool, o.beams)]; offer.score > worst.score) {
        worst = offer;
      }
    }
  }
  if (kept + sentence.pooled == 0) s.progress->not_finite = 1;  // Every token was banned.
  while (kept < o.beams) live[kept++] = no_hypothesis();
  sentence.done =
      at_limit || best_live == -kInfinity || pool_is_settled(o, sentence, pool, best_live);
  return sentence;
}

// Gives each new hypothesis its parent's history and ancestry. No cache entry moves.
template <class Team>
PF_SHARED void inherit(const Search& s, int b, int step, Team team) {
  const int first = b * s.options.beams, last = first + s.options.beams;
  const int64_t width = s.history_width();
  // A thread owns whole columns, so it can permute them without waiting for the others.
  for (int j = team.rank; j <= step + 1; j += team.size) {
    const bool newest = j == step + 1;
    for (int slot = first; slot < last; ++slot) {
      if (const Hypothesis& h = s.pool[slot]; h.parent >= 0) {
        s.pool_history[slot * width + j] = newest ? h.token : s.history_of(h.parent)[j];
      }
      if (const Hypothesis& h = s.live[slot]; h.parent >= 0) {
        s.spare[2 * slot * width + j] = newest ? h.token : s.history_of(h.parent)[j];
        if (!newest) s.spare[(2 * slot + 1) * width + j] = s.ancestry_of(h.parent)[j];
      }
    }
    for (int slot = first; slot < last; ++slot) {
      if (s.live[slot].parent < 0) continue;
      s.history_of(slot)[j] = s.spare[2 * slot * width + j];
      if (!newest) s.ancestry_of(slot)[j] = s.spare[(2 * slot + 1) * width + j];
    }
  }
  team.sync();
  for (int slot = first + team.rank; slot < last; slot += team.size) s.pool[slot].parent = -1;
}

// One step of sentence b, from the top tokens of its rows.
template <class Team>
PF_SHARED void advance_sentence(const Search& s, int b, Team team) {
  const SearchOptions& o = s.options;
  const Sentence sentence = s.sentence[b];
  if (sentence.done) return;
  const int count = o.beams * o.offers;
  Hypothesis* offer = s.offer + int64_t{b} * count;
  float* key = s.offer_key + int64_t{b} * count;
  Hypothesis* shortlist = s.shortlist + int64_t{b} * o.offers;

  const int forced = forced_token(s, b, sentence);
  for (int i = team.rank; i < count; i += team.size) {
    const Hypothesis made = make_offer(s, b * o.beams + i / o.offers, i % o.offers, forced);
    offer[i] = made;
    key[i] = made.score + o.diversity_rate * (i % o.offers);
    if (i < o.offers) shortlist[i] = no_hypothesis();
  }
  team.sync();

  // An offer's rank is the number of better ones.
  for (int i = team.rank; i < count; i += team.size) {
    const float own = key[i];
    if (!(own > -kInfinity)) continue;
    int rank = 0;
    for (int j = 0; j < count && rank < o.offers; ++j) {
      rank += key[j] > own || (key[j] == own && j < i);
    }
    if (rank < o.offers) shortlist[rank] = offer[i];
  }
  team.sync();

  if (team.rank == 0) {
    s.sentence[b] = deal(s, b, sentence);
    if (s.sentence[b].done) team.count_down(&s.progress->running);
  }
  team.sync();
  inherit(s, b, sentence.step, team);
}

}  // namespace pf
