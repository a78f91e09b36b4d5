// The settings and the state of a search. Sentence b owns the beam slots [b * K, (b + 1) * K).
#pragma once

#include "core/kernels.h"

namespace pf {

enum class BeamRule {
  kV1,           // Ended hypotheses keep their slots. With one beam: greedy search or sampling.
  kV2,           // Ended ones enter a pool, ranked by sum / ((5 + n) / 6)^penalty.
  kHuggingFace,  // Those among the K best enter a pool, ranked by sum / n^penalty.
};

enum class EarlyStopping { kWhenUnlikely, kWhenFull, kNever };

// Token sequences, each stored as its length and then its ids.
struct Words {
  const int32_t* data = nullptr;
  int size = 0;
};

struct SearchOptions {
  BeamRule rule;
  int beams;
  int offers;  // The best tokens that each beam offers, and the best offers that a step looks at.
  int vocabulary;
  int max_new_tokens, min_new_tokens;
  int start_id, fill_id;
  int first_id, last_id;  // Forced at the first step and at the limit; -1 for none.
  float length_penalty, diversity_rate;
  EarlyStopping early_stopping;
  float repetition_penalty, presence_penalty;
  int no_repeat_ngram_size;
  bool renormalize;  // Beam search normalises again after the bans and penalties.
  bool sample;
  float temperature, top_p;
  int top_k;
};

struct Sentence {
  uint64_t seed;
  int32_t memory_start, memory_length;
  int32_t prefix_length;
  int32_t step;    // Tokens made so far.
  int32_t pooled;  // Hypotheses in the pool.
  int32_t done;
};

// A live or pooled hypothesis, or the offer of one. An empty one has a score of -infinity.
struct Hypothesis {
  float score;  // Live: the summed log-probability. Pooled: what the pool is ranked by.
  int32_t length;
  int32_t ended;
  int32_t token;   // The last one.
  int32_t parent;  // The slot that it extends; -1 once its history has been copied from there.
};

struct Progress {
  int32_t running;     // Sentences that are not done.
  int32_t not_finite;  // Some row's logits were NaN or infinite.
};

// What the stack reads about each row of a step.
struct StepRows {
  int32_t *token, *position, *slot, *visible, *memory_start, *memory_length;
  float* uniform;
};

// N is max_new_tokens and C is offers.
struct Search {
  SearchOptions options;
  int sentences;
  Words end_ids, bad_words, stop_words;
  const int32_t* prefix;  // [B, prefix_width]
  int prefix_width;

  // Carried from step to step.
  Progress* progress;
  Sentence* sentence;     // [B]
  Hypothesis* live;       // [B * K]
  Hypothesis* pool;       // [B * K], unordered
  int32_t* history;       // [B * K, 1 + N]: the start token, then the new ones
  int32_t* pool_history;  // [B * K, 1 + N]
  int32_t* ancestry;      // [B * K, N]: the slot whose cache holds each position

  // Rewritten by each step.
  StepRows rows;
  int32_t* row_of;        // [B * K]: a slot's row, or -1 if it has nothing to compute
  int32_t* top_ids;       // [rows, C]
  float* top_values;      // [rows, C]
  float* log_sum_exp;     // [rows]
  Hypothesis* offer;      // [B * K, C]
  float* offer_key;       // [B * K, C]: what offers are selected by
  Hypothesis* shortlist;  // [B, C], best first
  int32_t* spare;         // [B * K, 2, 1 + N]

  PF_SHARED int slots() const { return sentences * options.beams; }
  PF_SHARED int64_t history_width() const { return options.max_new_tokens + 1; }
  PF_SHARED int32_t* history_of(int slot) const { return history + slot * history_width(); }
  PF_SHARED int32_t* ancestry_of(int slot) const {
    return ancestry + int64_t{slot} * options.max_new_tokens;
  }

  // Beam search edits log-probabilities without renormalising them; the rest edit logits.
  PF_SHARED bool edits_log_probabilities() const {
    return options.beams > 1 || options.rule != BeamRule::kV1;
  }
};

}  // namespace pf
