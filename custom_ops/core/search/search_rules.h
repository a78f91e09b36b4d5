// The rules of search, written once for every back end.
//
// A ThreadGroup is the set of threads that share one row or sentence: `rank` and `size`, `sync()`,
// which also makes their writes visible to each other, and `count_down(counter)`, safe between
// teams. It is one thread on the CPU and one block on a GPU.
#pragma once

#include <math.h>

#include "core/search/search.h"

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

PF_SHARED bool needs_row(const Search& s, int beam) {
  const Hypothesis& live = s.live[beam];
  return !s.sentence[beam / s.options.beams].done && !live.ended && live.score > -kInfinity;
}

// Describes `beam` as `row` of the step. A beam that needs no row may still be given one: it sees
// no key and writes none.
PF_SHARED void fill_row(const Search& s, int beam, int row) {
  const Sentence& sentence = s.sentence[beam / s.options.beams];
  const SentenceOptions& own = s.sentence_options[beam / s.options.beams];
  const bool needed = needs_row(s, beam);
  const int position = needed ? sentence.prompt_length - 1 + sentence.step : 0;
  s.row_of[beam] = needed ? row : -1;
  if (needed) s.ancestry_of(beam)[position] = beam;
  s.rows.token[row] = needed ? s.live[beam].token : s.options.fill_id;
  s.rows.position[row] = position;
  s.rows.beam[row] = needed ? beam : -1;
  s.rows.visible[row] = needed ? position + 1 : 0;
  s.rows.memory_start[row] = sentence.memory_start;
  s.rows.memory_length[row] = needed ? sentence.memory_length : 0;
  const float uniform = (random_word(sentence.seed, sentence.step) >> 40) * 0x1p-24f;
  s.rows.draw[row] = {own.temperature, own.top_p, own.top_k, uniform};
}

// ---- edit

// Applies the penalties and the bans to one row's logits.
template <class ThreadGroup>
PF_SHARED void constrain_row(const Search& s, int row, float* logits, ThreadGroup group) {
  const int beam = s.rows.beam[row], b = beam / s.options.beams;
  const SentenceOptions& own = s.sentence_options[b];
  const int seen = s.rows.visible[row];  // The history's length, prompt included.
  const int32_t* history = s.history_of(beam);

  if (own.has_penalties()) {
    // All are read before any is written, so a token that repeats is penalised once.
    const float origin = s.processes_log_probabilities() ? s.log_sum_exp[row] : 0;
    float* penalised = s.penalised + int64_t{row} * s.options.max_length;
    for (int i = group.rank; i < seen; i += group.size) {
      const float x = logits[history[i]] - origin;
      const float scaled = x < 0 ? x * own.repetition_penalty : x / own.repetition_penalty;
      penalised[i] = scaled - own.presence_penalty + origin;
    }
    group.sync();
    for (int i = group.rank; i < seen; i += group.size) logits[history[i]] = penalised[i];
    group.sync();
  }

  if (const int context = own.no_repeat_ngram_size - 1; context >= 0) {
    for (int i = group.rank; i + context < seen; i += group.size) {
      if (same_tokens(history + i, history + seen - context, context)) {
        logits[history[i + context]] = -kInfinity;
      }
    }
  }

  int index = 0;
  for (int at = own.bad_words.first; at < own.bad_words.last; at += 1 + s.words[at], ++index) {
    const int context = s.words[at] - 1;
    const int32_t* word = s.words + at + 1;
    if (index % group.size == group.rank && context < seen &&
        same_tokens(word, history + seen - context, context)) {
      logits[word[context]] = -kInfinity;
    }
  }

  if (s.sentence[b].step < own.min_new_tokens) {
    const Words ends = s.options.end_ids;
    for (int at = ends.first + 2 * group.rank; at < ends.last; at += 2 * group.size) {
      logits[s.words[at + 1]] = -kInfinity;
    }
  }
}

template <class ThreadGroup>
PF_SHARED void process_row(Processor processor, const Search& s, int row, float* logits,
                           ThreadGroup group) {
  if (s.rows.beam[row] < 0) return;
  if (processor == Processor::kPenalties) return constrain_row(s, row, logits, group);
  const float temperature = s.rows.draw[row].temperature;
  for (int i = group.rank; i < s.options.vocabulary; i += group.size) logits[i] /= temperature;
}

// ---- advance

// Whether the `made` new tokens and then `token` end with one of the words.
PF_SHARED bool completes_word(const Search& s, Words list, const int32_t* tokens, int made,
                              int token) {
  for (int at = list.first; at < list.last; at += 1 + s.words[at]) {
    const int context = s.words[at] - 1;
    const int32_t* word = s.words + at + 1;
    if (word[context] == token && context <= made &&
        same_tokens(word, tokens + made - context, context)) {
      return true;
    }
  }
  return false;
}

// Whether `text` ends just before byte `end` of the table, in `token`, which follows those `made`.
PF_SHARED bool text_ends_at(const TokenTexts& texts, const int32_t* text, int size,
                            const int32_t* tokens, int made, int token, int end) {
  for (int start = texts.start(token); size > 0;) {
    if (end > start) {
      if (texts.bytes[--end] != text[--size]) return false;
    } else {
      if (made == 0) return false;
      start = texts.start(tokens[--made]);
      end = texts.start(tokens[made] + 1);
    }
  }
  return true;
}

PF_SHARED bool completes_text(const Search& s, Words list, const int32_t* tokens, int made,
                              int token) {
  const TokenTexts& texts = s.token_texts;
  for (int at = list.first; at < list.last; at += 1 + s.words[at]) {
    for (int end = texts.start(token) + 1; end <= texts.start(token + 1); ++end) {
      if (text_ends_at(texts, s.words + at + 1, s.words[at], tokens, made, token, end)) return true;
    }
  }
  return false;
}

PF_SHARED int forced_token(const Search& s, const SentenceOptions& own, int step) {
  if (step < own.prefix.size()) return s.words[own.prefix.first + step];
  if (step + 1 == own.max_new_tokens && s.options.last_id >= 0) return s.options.last_id;
  return step == 0 ? s.options.first_id : -1;
}

PF_SHARED Hypothesis no_hypothesis() { return {-kInfinity, 0, 0, 0, 0, -1, 0}; }

// The j-th best way for a beam to go on. A forced token is the only way, and costs nothing.
PF_SHARED Hypothesis make_offer(const Search& s, const SentenceOptions& own, int prompt, int beam,
                                int j, int forced) {
  const Hypothesis live = s.live[beam];
  const int row = s.row_of[beam];
  if (live.ended && j == 0) return {live.score, live.length, 1, s.options.fill_id, 0, beam, 0};
  if (row < 0) return no_hypothesis();
  if (!(fabsf(s.log_sum_exp[row]) < kInfinity)) {
    s.progress->not_finite = 1;
    return no_hypothesis();
  }
  const int64_t at = int64_t{row} * s.options.candidates + j;
  const int token = forced < 0 ? s.top_ids[at] : j == 0 ? forced : -1;
  if (token < 0) return no_hypothesis();
  const float gain = forced < 0 ? s.top_values[at] - s.log_sum_exp[row] : 0;
  const int32_t* made = s.history_of(beam) + prompt;
  const bool ended = completes_word(s, s.options.end_ids, made, live.length, token) ||
                     completes_word(s, own.stop_words, made, live.length, token) ||
                     completes_text(s, own.stop_texts, made, live.length, token);
  return {live.score + gain, live.length + 1, ended, token, gain, beam, j};
}

// What a pooled hypothesis's sum is divided by.
PF_SHARED float length_divisor(const SearchOptions& o, const SentenceOptions& own, int length) {
  return powf(o.rule == BeamRule::kV2 ? (5.0f + length) / 6 : length, own.length_penalty);
}

// FasterTransformer's term, on the scale of pooled scores. PaddleNLP's rules pool without one.
PF_SHARED float diversity_of(const SearchOptions& o, const SentenceOptions& own, int choice) {
  return o.rule == BeamRule::kHuggingFace ? own.diversity_rate * (choice % o.beams) : 0;
}

PF_SHARED float selection_key(const SearchOptions& o, const SentenceOptions& own,
                              const Hypothesis& offer) {
  if (own.diversity_rate == 0 || offer.parent < 0) return offer.score;
  if (o.rule != BeamRule::kHuggingFace) return offer.score + own.diversity_rate * offer.choice;
  return offer.score + diversity_of(o, own, offer.choice) * length_divisor(o, own, offer.length);
}

PF_SHARED int worst_of(const Hypothesis* pool, int count) {
  int worst = 0;
  for (int i = 1; i < count; ++i) {
    if (pool[i].score <= pool[worst].score) worst = i;
  }
  return worst;
}

// Whether the pool is final, given the best sum that is still live.
PF_SHARED bool pool_is_settled(const SearchOptions& o, const SentenceOptions& own,
                               const Sentence& sentence, const Hypothesis* pool, float best_live) {
  const bool v2 = o.rule == BeamRule::kV2;
  if (sentence.pooled < (v2 ? 1 : o.beams)) return false;
  const float worst = pool[worst_of(pool, sentence.pooled)].score;
  if (v2) return worst > best_live / length_divisor(o, own, own.max_new_tokens);
  if (o.early_stopping == EarlyStopping::kWhenFull) return true;
  const bool longest = o.early_stopping == EarlyStopping::kNever && own.length_penalty > 0;
  return worst >= best_live / length_divisor(o, own, longest ? own.max_new_tokens : sentence.step);
}

// Deals the shortlist out to the beam beams and the pool, and returns the sentence after the step.
PF_SHARED Sentence deal(const Search& s, const SentenceOptions& own, int b, Sentence sentence) {
  const SearchOptions& o = s.options;
  Hypothesis* live = s.live + b * o.beams;
  Hypothesis* pool = s.pool + b * o.beams;
  const bool at_limit = ++sentence.step >= own.max_new_tokens;
  const bool hugging_face = o.rule == BeamRule::kHuggingFace;

  int kept = 0;
  float best_live = -kInfinity;
  for (int rank = 0; rank < o.candidates; ++rank) {
    Hypothesis offer = s.shortlist[int64_t{b} * o.candidates + rank];
    if (offer.parent < 0) break;
    if (o.rule == BeamRule::kV1 || !(offer.ended || (hugging_face && at_limit))) {
      if (kept == o.beams) continue;
      live[kept++] = offer;
      if (!offer.ended) best_live = fmaxf(best_live, offer.score);
    } else if (!hugging_face || rank < o.beams) {
      offer.score =
          offer.score / length_divisor(o, own, offer.length) + diversity_of(o, own, offer.choice);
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
      at_limit || best_live == -kInfinity || pool_is_settled(o, own, sentence, pool, best_live);
  return sentence;
}

// Gives each new hypothesis its parent's tokens and ancestry. No cache entry moves.
template <class ThreadGroup>
PF_SHARED void inherit(const Search& s, int b, const Sentence& before, ThreadGroup group) {
  const int first = b * s.options.beams, last = first + s.options.beams;
  const int prompt = before.prompt_length, step = before.step;
  // A lone beam is its own parent.
  const int from = s.options.beams == 1 && s.pool[first].parent < 0 ? step : 0;
  // A thread owns whole columns, so it can permute them without waiting for the others.
  for (int t = from + group.rank; t <= step; t += group.size) {
    const auto link_of = [&](const Hypothesis& h) {
      if (t < step) return s.link(h.parent, prompt, t);
      return Link{h.token, h.gain, s.ancestry_of(h.parent)[prompt + t - 1]};
    };
    for (int beam = first; beam < last; ++beam) {
      if (s.pool[beam].parent >= 0) s.pooled[s.made_at(beam, t)] = link_of(s.pool[beam]);
      if (s.live[beam].parent >= 0) s.spare[s.made_at(beam, t)] = link_of(s.live[beam]);
    }
    for (int beam = first; beam < last; ++beam) {
      if (s.live[beam].parent >= 0) s.set_link(beam, prompt, t, s.spare[s.made_at(beam, t)]);
    }
  }
  group.sync();
  for (int beam = first + group.rank; beam < last; beam += group.size) s.pool[beam].parent = -1;
}

// One step of sentence b, from the top tokens of its rows.
template <class ThreadGroup>
PF_SHARED void advance_sentence(const Search& s, int b, ThreadGroup group) {
  const SearchOptions& o = s.options;
  const Sentence sentence = s.sentence[b];
  const SentenceOptions own = s.sentence_options[b];
  if (sentence.done) return;
  const int count = o.beams * o.candidates;
  Hypothesis* offer = s.offer + int64_t{b} * count;
  float* key = s.offer_key + int64_t{b} * count;
  Hypothesis* shortlist = s.shortlist + int64_t{b} * o.candidates;

  const int forced = forced_token(s, own, sentence.step);
  for (int i = group.rank; i < count; i += group.size) {
    const Hypothesis made = make_offer(s, own, sentence.prompt_length,
                                       b * o.beams + i / o.candidates, i % o.candidates, forced);
    offer[i] = made;
    key[i] = selection_key(o, own, made);
    if (i < o.candidates) shortlist[i] = no_hypothesis();
  }
  group.sync();

  // An offer's rank is the number of better ones.
  for (int i = group.rank; i < count; i += group.size) {
    const float mine = key[i];
    if (!(mine > -kInfinity)) continue;
    int rank = 0;
    for (int j = 0; j < count && rank < o.candidates; ++j) {
      rank += key[j] > mine || (key[j] == mine && j < i);
    }
    if (rank < o.candidates) shortlist[rank] = offer[i];
  }
  group.sync();

  if (group.rank == 0) {
    s.sentence[b] = deal(s, own, b, sentence);
    if (s.sentence[b].done) group.count_down(&s.progress->running);
  }
  group.sync();
  inherit(s, b, sentence, group);
}

}  // namespace pf
