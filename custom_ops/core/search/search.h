// The options and the state of a search. A sentence has a search of its own, with K beams. Those
// with equal settings take their steps together, as a SearchBatch.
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

// The options that all sentences of a request share.
struct SearchOptions {
  BeamRule rule;
  int beams;
  int returned;    // How many of a sentence's hypotheses are wanted.
  int candidates;  // How many of a sentence's best candidates a step considers.
  int vocabulary;
  Words end_ids;
  int fill_id;
  int last_id;  // The token forced at the limit, or -1.
  EarlyStopping early_stopping;
  bool renormalize;  // Beam search normalises again after the bans and penalties.
  bool sample;
  // As in PaddleNLP, a lone beam's score is a mean: of its logits or, if it samples, of its
  // log-probabilities before the temperature.
  bool mean_scores;

  // As in transformers, beam search penalises log-probabilities, and other searches raw logits.
  PF_SHARED bool processes_log_probabilities() const { return beams > 1 || rule != BeamRule::kV1; }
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
  int32_t memory_block, memory_length;  // Its keys in the cross-attention caches.
  int32_t prompt_length;                // After an encoder, the prompt is the start token.
  int32_t first_seen;  // Where its history has ids: after a prompt of embeddings, and otherwise 0.
  Continuation continuation;
};

struct Progress {
  int32_t step = 0;      // The number of tokens generated so far.
  int32_t finished = 0;  // The number of finished hypotheses.
  int32_t done = 0;
  int32_t not_finite = 0;  // Set when a beam's logits are NaN or infinite.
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
  int32_t slot;  // That of the token before.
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

// The inputs of a step, with one entry for each row of its logits.
struct StepRows {
  int32_t *token, *index, *sequence, *visible, *memory_block, *memory_length;
  int32_t *position, *height_offset, *width_offset, *type;  // The parts of a Place.
  Draw* draw;
  float* floor;  // A logit below this cannot give one of the sentence's best candidates.
};

// What the searches of a batch share in a step. C is the number of candidates.
struct SharedStep {
  StepRows rows;
  int32_t* top_ids;    // [rows, C]
  float* top_values;   // [rows, C]
  float* log_sum_exp;  // [rows]
  int32_t* running;    // The number of sentences that are not done.
};

// What may be done with a step's logits before tokens are chosen. kForcedWords only reads them.
enum class Processor { kPenalties, kTemperature, kForcedWords };

// In the shapes, N is max_new_tokens, L is max_length() and W is forced_words.
struct Search : SharedStep {
  int first_sequence;  // The pass's number for beam 0. SearchBatch sets this, and the SharedStep.
  SearchOptions options;
  SentenceOptions own;
  Sentence sentence;
  const int32_t* words;
  TokenTexts token_texts;

  // These arrays are carried from step to step.
  Progress* progress;
  Hypothesis* live;  // [K]
  int32_t* history;  // [K, L]: the prompt, then the new tokens
  // [K, L]: where each position is cached. The host enters a position's slots before its step.
  int32_t* slots;
  float* log_probabilities;     // [K, N]
  Hypothesis* finished;         // [K], unordered
  uint64_t* finished_heap;      // [K]: their sort keys, the worst first
  TokenEntry* finished_tokens;  // [K, N]

  // These arrays are rewritten by each step.
  int32_t* row_of;           // [K]: a beam's row, or -1 if it has nothing to compute
  uint64_t* candidate_keys;  // [K * C]
  int32_t* candidate_count;
  Hypothesis* best;         // [C]: the best candidates, in order
  float* penalised;         // [K, L]
  TokenEntry* inherited;    // [K, N]: the histories on their way to new beams
  WordMatch* matches;       // [K, W]
  BankedCandidate* banked;  // [C + K * (1 + W)]: the candidates that compete for beams
  uint64_t* banked_keys;    // The same shape.

  PF_SHARED int max_length() const { return sentence.prompt_length + own.max_new_tokens; }
  PF_SHARED int beam_of(int row) const { return rows.sequence[row] - first_sequence; }
  PF_SHARED int32_t* history_of(int beam) const { return history + int64_t{beam} * max_length(); }
  PF_SHARED int32_t* slots_of(int beam) const { return slots + int64_t{beam} * max_length(); }
  PF_SHARED WordMatch* matches_of(int beam) const {
    return matches + int64_t{beam} * own.forced_words;
  }
  PF_SHARED int banked_count() const {
    return options.candidates + options.beams * (1 + own.forced_words);
  }

  // The index of a beam's new token t in an array [K, N].
  PF_SHARED int64_t token_index(int beam, int t) const {
    return int64_t{beam} * own.max_new_tokens + t;
  }

  // New token t of a live hypothesis.
  PF_SHARED TokenEntry entry(int beam, int t) const {
    const int at = sentence.prompt_length + t;
    return {history_of(beam)[at], log_probabilities[token_index(beam, t)], slots_of(beam)[at - 1]};
  }
  PF_SHARED void set_entry(int beam, int t, TokenEntry entry) const {
    const int at = sentence.prompt_length + t;
    history_of(beam)[at] = entry.token;
    log_probabilities[token_index(beam, t)] = entry.log_probability;
    slots_of(beam)[at - 1] = entry.slot;
  }
};

// Searches whose tokens are selected by the same kernels. Their rows follow each other.
struct SearchBatch {
  const Search* searches;
  int count;
  int first_sequence;
  SharedStep step;
  SearchOptions options;  // The first search's. Only `returned`, the ids and the stopping may vary.
  int max_length;
  // Whether any of them needs the processor, which leaves the others' logits as they are.
  bool penalties, temperature, forced_words;

  PF_SHARED int total_beams() const { return count * options.beams; }
  PF_SHARED Search operator[](int b) const {
    Search s = searches[b];
    static_cast<SharedStep&>(s) = step;
    s.first_sequence = first_sequence + b * options.beams;
    return s;
  }
  // About how many items a processor handles in a row.
  int work_of(Processor processor) const {
    return processor == Processor::kTemperature ? options.vocabulary : max_length;
  }
};

PF_SHARED bool same_tokens(const int32_t* a, const int32_t* b, int count) {
  for (int i = 0; i < count; ++i) {
    if (a[i] != b[i]) return false;
  }
  return true;
}

}  // namespace pf
