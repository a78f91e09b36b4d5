// The options and the state of a search. A batch has B sentences of K beams each, and sentence b
// owns the beams [b * K, (b + 1) * K).
//
// The other headers of this folder hold the rules, written once for every back end. Their functions
// are run by a ThreadGroup: one thread on the CPU, and one block on a GPU. A group has
//   rank, size             this thread's number, and how many there are;
//   sync()                 a barrier, after which the threads see each other's writes;
//   add(counter, n)        an atomic addition, which returns the earlier value;
//   sort(keys, n, wanted)  puts the `wanted` largest of n keys first, in order, and then syncs.
#pragma once

#include "core/kernels/kernels.h"
#include "core/search/place.h"

namespace pf {

// What becomes of a hypothesis that has ended.
enum class BeamRule {
  kV1,           // It keeps its beam. With one beam this is greedy search or sampling.
  kV2,           // It joins the finished ones, ranked by sum / ((5 + length) / 6)^penalty.
  kHuggingFace,  // If among the K best, it joins the finished ones, ranked by sum / length^penalty.
  kPaddleNlp,    // The same, but ranked as in kV2, by a length without the end token.
};

enum class EarlyStopping { kWhenUnlikely, kWhenFull, kNever };

// A range of Search::words. In a list of words, each word is its length followed by its ids.
struct Words {
  int32_t first, last;

  PF_SHARED int size() const { return last - first; }
};

// The bytes of each token. The caller's table is never validated, so reads are clamped to it.
struct TokenTexts {
  const uint8_t* bytes;
  const int32_t* starts;
  int size;

  PF_SHARED int start(int token) const {
    return starts[token] < 0 ? 0 : starts[token] > size ? size : starts[token];
  }
};

// The options that all sentences share.
struct SearchOptions {
  BeamRule rule;
  int beams;
  int returned;    // How many of a sentence's hypotheses are wanted.
  int candidates;  // How many of a sentence's best candidates a step considers.
  int vocabulary;
  int max_new_tokens;  // The largest limit of any sentence.
  int max_length;      // The largest sum of a sentence's prompt and its limit.
  int forced_words;    // The most that any sentence has.
  Words end_ids;
  int fill_id;
  int last_id;  // The token forced at the limit, or -1.
  EarlyStopping early_stopping;
  bool renormalize;  // Beam search normalises again after the bans and penalties.
  bool sample;
  // As in PaddleNLP, a lone beam's score is a mean: of its logits or, if it samples, of its
  // log-probabilities before the temperature.
  bool mean_scores;
};

struct SentenceOptions {
  int32_t max_new_tokens, min_new_tokens;
  float length_penalty, diversity_rate;
  float repetition_penalty, presence_penalty;
  int32_t no_repeat_ngram_size;
  float temperature, top_p, min_p;
  int32_t top_k;
  int32_t first_id;      // The token forced at the first step, or -1.
  int32_t penalised_id;  // The penalties count this token as seen; -1 for none.
  Words bad_words, stop_words, stop_texts;
  Words first_bad_words;  // These are banned only in the first step that is not forced.
  Words prefix;           // The forced ids, without a length before them.
  Words force_words;      // Every hypothesis must include these.
  int32_t forced_words, forced_tokens;  // How many they are, and how many tokens they have.

  // How many tokens are forced at the start.
  PF_SHARED int opening() const { return prefix.size() > 0 ? prefix.size() : first_id >= 0; }
  PF_SHARED bool has_penalties() const { return repetition_penalty != 1 || presence_penalty != 0; }
};

struct Sentence {
  uint64_t seed;
  int32_t memory_start, memory_length;  // Its keys in the cross-attention caches.
  int32_t prompt_length;                // After an encoder, the prompt is the start token.
  int32_t first_seen;  // Where its history has ids: after a prompt of embeddings, and otherwise 0.
  Continuation continuation;
  int32_t step = 0;      // The number of tokens generated so far.
  int32_t finished = 0;  // The number of finished hypotheses.
  int32_t done = 0;
};

// A live or finished hypothesis, or a candidate. The default value stands for none.
struct Hypothesis {
  float score = -kInfinity;  // The summed log-probability; once finished, with the length penalty.
  int32_t length = 0;
  int32_t ended = 0;
  int32_t token = 0;          // The last token.
  float log_probability = 0;  // That of the last token.
  int32_t parent = -1;        // The beam that it extends; -1 once a finished one has its history.
  int32_t token_rank = 0;     // 0 if the last token was the parent's likeliest.
};

// What a hypothesis remembers about one of its new tokens.
struct TokenEntry {
  int32_t token;
  float log_probability;
  int32_t ancestor;  // The ancestry table's entry for the token before.
};

// How far a beam has come with a forced word.
struct WordMatch {
  int32_t
      matched;   // All its tokens if the beam has the word, and otherwise those that end the beam.
  int32_t next;  // The token that goes on with it, or -1.
  float logit;   // That token's.
};

struct BankedCandidate {
  Hypothesis hypothesis;
  int32_t bank;  // How many forced tokens it has.
  bool allocated;
};

struct Progress {
  uint64_t signature;  // A hash of the sizes that the state was laid out for.
  int32_t running;     // The number of sentences that are not done.
  int32_t not_finite;  // Set when a beam's logits are NaN or infinite.
};

// The inputs of a step, with one entry for each row of its logits.
struct StepRows {
  int32_t *token, *slot, *beam, *visible, *memory_start, *memory_length;
  int32_t *position, *height_offset, *width_offset, *type;  // The parts of a Place.
  Draw* draw;
  float* floor;  // A logit below this cannot give one of the sentence's best candidates.
};

// What may be done with a step's logits before tokens are chosen. kForcedWords only reads them.
enum class Processor { kPenalties, kTemperature, kForcedWords };

// In the shapes, N is max_new_tokens, L is max_length, C is candidates and W is forced_words.
struct Search {
  SearchOptions options;
  int sentences;
  const SentenceOptions* sentence_options;  // [B]
  const int32_t* words;
  TokenTexts token_texts;

  // These arrays are carried from step to step.
  Progress* progress;
  Sentence* sentence;           // [B]
  Hypothesis* live;             // [B * K]
  int32_t* history;             // [B * K, L]: the prompt, then the new tokens
  int32_t* ancestry;            // [B * K, L]: the beam that cached each position; see recycler.h
  float* log_probabilities;     // [B * K, N]
  Hypothesis* finished;         // [B, K], unordered
  uint64_t* finished_heap;      // [B, K]: their sort keys, the worst first
  TokenEntry* finished_tokens;  // [B * K, N]

  // These arrays are rewritten by each step.
  StepRows rows;
  int32_t* row_of;           // [B * K]: a beam's row, or -1 if it has nothing to compute
  int32_t* top_ids;          // [rows, C]
  float* top_values;         // [rows, C]
  float* log_sum_exp;        // [rows]
  uint64_t* candidate_keys;  // [B, K * C]
  int32_t* candidate_count;  // [B]
  Hypothesis* best;          // [B, C]: the best candidates, in order
  float* penalised;          // [rows, L]
  TokenEntry* inherited;     // [B * K, N]: the histories on their way to new beams
  WordMatch* matches;        // [rows, W]
  BankedCandidate* banked;   // [B, C + K * (1 + W)]: the candidates that compete for beams
  uint64_t* banked_keys;     // The same shape.

  PF_SHARED int total_beams() const { return sentences * options.beams; }
  PF_SHARED int32_t* history_of(int beam) const {
    return history + int64_t{beam} * options.max_length;
  }
  PF_SHARED int32_t* ancestry_of(int beam) const {
    return ancestry + int64_t{beam} * options.max_length;
  }

  PF_SHARED WordMatch* matches_of(int row) const {
    return matches + int64_t{row} * options.forced_words;
  }
  PF_SHARED int64_t banked_per_sentence() const {
    return options.candidates + options.beams * (1 + options.forced_words);
  }

  // The index of a beam's new token t in an array [B * K, N].
  PF_SHARED int64_t token_index(int beam, int t) const {
    return int64_t{beam} * options.max_new_tokens + t;
  }

  // New token t of a live hypothesis whose prompt has `prompt` tokens.
  PF_SHARED TokenEntry entry(int beam, int prompt, int t) const {
    return {history_of(beam)[prompt + t], log_probabilities[token_index(beam, t)],
            ancestry_of(beam)[prompt + t - 1]};
  }
  PF_SHARED void set_entry(int beam, int prompt, int t, TokenEntry entry) const {
    history_of(beam)[prompt + t] = entry.token;
    log_probabilities[token_index(beam, t)] = entry.log_probability;
    ancestry_of(beam)[prompt + t - 1] = entry.ancestor;
  }

  // As in transformers, beam search penalises log-probabilities, and other searches raw logits.
  PF_SHARED bool processes_log_probabilities() const {
    return options.beams > 1 || options.rule != BeamRule::kV1;
  }
};

PF_SHARED bool same_tokens(const int32_t* a, const int32_t* b, int count) {
  for (int i = 0; i < count; ++i) {
    if (a[i] != b[i]) return false;
  }
  return true;
}

}  // namespace pf
