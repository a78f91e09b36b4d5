// The settings and the state of a search. Sentence b owns the beam beams [b * K, (b + 1) * K).
#pragma once

#include "core/kernels/kernels.h"

namespace pf {

enum class BeamRule {
  kV1,           // Ended hypotheses keep their beams. With one beam: greedy search or sampling.
  kV2,           // Ended ones enter a pool, ranked by sum / ((5 + n) / 6)^penalty.
  kHuggingFace,  // Those among the K best enter a pool, ranked by sum / n^penalty.
};

enum class EarlyStopping { kWhenUnlikely, kWhenFull, kNever };

// A stretch of Search::words. A list holds token sequences, each as its length and then its ids.
struct Words {
  int32_t first, last;

  PF_SHARED int size() const { return last - first; }
};

// The bytes of each token. The table is the caller's and is never scanned, so reads are clamped.
struct TokenTexts {
  const uint8_t* bytes;
  const int32_t* starts;
  int size;

  PF_SHARED int start(int token) const {
    return starts[token] < 0 ? 0 : starts[token] > size ? size : starts[token];
  }
};

struct SearchOptions {
  BeamRule rule;
  int beams;
  int candidates;  // The best tokens that each beam candidates, and the best candidates that a step
                   // looks at.
  int vocabulary;
  int max_new_tokens;  // The largest of the sentences',
  int max_length;      // and the same with their prompts.
  Words end_ids;
  int fill_id;
  int first_id, last_id;  // Forced at the first step and at the limit; -1 for none.
  EarlyStopping early_stopping;
  bool renormalize;  // Beam search normalises again after the bans and penalties.
  bool sample;
};

struct SentenceOptions {
  int32_t max_new_tokens, min_new_tokens;
  float length_penalty, diversity_rate;
  float repetition_penalty, presence_penalty;
  int32_t no_repeat_ngram_size;
  float temperature, top_p;
  int32_t top_k;
  Words bad_words, stop_words, stop_texts;
  Words prefix;  // Just the ids.

  PF_SHARED bool has_penalties() const { return repetition_penalty != 1 || presence_penalty != 0; }
};

struct Sentence {
  uint64_t seed;
  int32_t memory_start, memory_length;
  int32_t prompt_length;  // With an encoder, the prompt is the start token.
  int32_t step;           // Tokens made so far.
  int32_t pooled;         // Hypotheses in the pool.
  int32_t done;
};

// A live or pooled hypothesis, or the offer of one. An empty one has a score of -infinity.
struct Hypothesis {
  float score;  // Live: the summed log-probability. Pooled: what the pool is ranked by.
  int32_t length;
  int32_t ended;
  int32_t token;   // The last one,
  float gain;      // and its log-probability.
  int32_t parent;  // The beam that it extends; -1 once its history has been copied from there.
  int32_t choice;  // The token's rank among that beam's candidates.
};

// One new token of a hypothesis.
struct Link {
  int32_t token;
  float gain;
  int32_t ancestor;  // The ancestry of the token before.
};

struct Progress {
  uint64_t signature;  // Of the sizes that the state was laid out for.
  int32_t filled;      // Units of prefill.h.
  int32_t running;     // Sentences that are not done.
  int32_t not_finite;  // Some row's logits were NaN or infinite.
};

// What the stack reads about each row of a step.
struct StepRows {
  int32_t *token, *position, *beam, *visible, *memory_start, *memory_length;
  Draw* draw;
};

// What may be done to a step's logits before tokens are chosen.
enum class Processor { kPenalties, kTemperature };

// N is max_new_tokens, L is max_length and C is candidates.
struct Search {
  SearchOptions options;
  int sentences;
  const SentenceOptions* sentence_options;  // [B]
  const int32_t* words;
  TokenTexts token_texts;

  // Carried from step to step.
  Progress* progress;
  Sentence* sentence;  // [B]
  Hypothesis* live;    // [B * K]
  Hypothesis* pool;    // [B * K], unordered
  int32_t* history;    // [B * K, L]: the prompt, then the new tokens
  int32_t* ancestry;   // [B * K, L]: the beam whose cache holds each position, or see recycler.h
  float* gains;        // [B * K, N]
  Link* pooled;        // [B * K, N]

  // Rewritten by each step.
  StepRows rows;
  int32_t* row_of;        // [B * K]: a beam's row, or -1 if it has nothing to compute
  int32_t* top_ids;       // [rows, C]
  float* top_values;      // [rows, C]
  float* log_sum_exp;     // [rows]
  Hypothesis* offer;      // [B * K, C]
  float* offer_key;       // [B * K, C]: what candidates are selected by
  Hypothesis* shortlist;  // [B, C], best first
  float* penalised;       // [rows, L]
  Link* spare;            // [B * K, N]

  PF_SHARED int total_beams() const { return sentences * options.beams; }
  PF_SHARED int32_t* history_of(int beam) const {
    return history + int64_t{beam} * options.max_length;
  }
  PF_SHARED int32_t* ancestry_of(int beam) const {
    return ancestry + int64_t{beam} * options.max_length;
  }
  PF_SHARED int64_t made_at(int beam, int t) const {
    return int64_t{beam} * options.max_new_tokens + t;
  }

  // New token t of a live hypothesis.
  PF_SHARED Link link(int beam, int prompt, int t) const {
    return {history_of(beam)[prompt + t], gains[made_at(beam, t)],
            ancestry_of(beam)[prompt + t - 1]};
  }
  PF_SHARED void set_link(int beam, int prompt, int t, Link link) const {
    history_of(beam)[prompt + t] = link.token;
    gains[made_at(beam, t)] = link.gain;
    ancestry_of(beam)[prompt + t - 1] = link.ancestor;
  }

  // Beam search edits log-probabilities without renormalising them; the rest edit logits.
  PF_SHARED bool processes_log_probabilities() const {
    return options.beams > 1 || options.rule != BeamRule::kV1;
  }
};

}  // namespace pf
