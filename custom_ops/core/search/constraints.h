// Forced words: beam search in which every hypothesis must include given runs of tokens. This is
// dynamic beam allocation (Post and Vilar, 2018). A candidate's bank is the number of forced tokens
// that it has, and the banks share the same K beams however many words there are.
//
// A beam's progress is read from its history in each step, so the search carries no more state.
#pragma once

#include "core/search/candidates.h"
#include "core/search/stopping.h"

namespace pf {

// The longest start of the word, of at most `most` tokens, that ends the `count` tokens.
PF_SHARED int overlap(const int32_t* word, int most, const int32_t* tokens, int count) {
  int size = most < count ? most : count;
  while (size > 0 && !same_tokens(word, tokens + count - size, size)) --size;
  return size;
}

// Notes how far a row's beam has come with each word, and the logit of the token that goes on.
template <class ThreadGroup>
PF_SHARED void match_forced_words(const Search& s, int row, const float* logits,
                                  ThreadGroup group) {
  const int beam = s.beam_of(row), count = s.progress->step;
  const Words list = s.own.force_words;
  const int32_t* tokens = s.history_of(beam) + s.sentence.prompt_length;
  int index = 0;
  for (int at = list.first; at < list.last; at += 1 + s.words[at], ++index) {
    if (index % group.size != group.rank) continue;
    const int size = s.words[at];
    const int32_t* word = s.words + at + 1;
    bool whole = false;
    for (int t = 0; t + size <= count && !whole; ++t) whole = same_tokens(word, tokens + t, size);
    const int matched = whole ? size : overlap(word, size - 1, tokens, count);
    s.matches_of(beam)[index] = whole ? WordMatch{size, -1, -kInfinity}
                                      : WordMatch{matched, word[matched], logits[word[matched]]};
  }
}

// The candidates of a sentence with forced words, and their allocation to the beams. They are the C
// best of all, each beam's likeliest token, and each token that takes a beam on with a word.
class BeamAllocation {
 public:
  PF_SHARED BeamAllocation(const Search& s, const Candidates& candidates)
      : s_(s),
        o_(s.options),
        own_(s.own),
        candidates_(candidates),
        count_(s.banked_count()),
        banked_(s.banked),
        keys_(s.banked_keys) {}

  // Replaces the sentence's best candidates by those that are allocated a beam, or may finish.
  template <class ThreadGroup>
  PF_SHARED void run(ThreadGroup group) const {
    for (int i = group.rank; i < count_; i += group.size) {
      const Hypothesis h = candidate(i);
      const int bank = h.parent >= 0 && h.score > -kInfinity ? bank_of(h) : -1;
      banked_[i] = {h, bank, false};
      const bool competes = bank >= 0 && can_complete(h, bank) && !is_beaten(h, bank);
      keys_[i] = competes ? sort_key(candidates_.selection_score(h), i) : 0;
    }
    group.sync();
    group.sort(keys_, count_, count_);
    if (group.rank == 0) allocate();
    group.sync();
  }

 private:
  // What a forced token takes from the summed log-probability. On t5-small's news translations at
  // beam 4, halving or doubling either moves chrF by 1.2 at most.
  static constexpr float kLeastCost = 2, kMostCost = 8;

  // Whether the token goes on with one of the first `words` words of the beam.
  PF_SHARED bool goes_on(int beam, int words, int token) const {
    for (int w = 0; w < words; ++w) {
      if (s_.matches_of(beam)[w].next == token) return true;
    }
    return false;
  }

  // A candidate of two kinds is listed once, and is none in its other place.
  PF_SHARED Hypothesis candidate(int i) const {
    if (i < o_.candidates) {
      const Hypothesis& h = s_.best[i];
      if (h.token_rank == 0 || goes_on(h.parent, own_.forced_words, h.token)) return {};
      // A beam that would end goes on only with a word. Past its end a model repeats itself, which
      // costs so little that a length penalty would favour it.
      return with_end(s_, candidates_.extend(h.parent, 0)).ended ? Hypothesis{} : h;
    }
    const int beam = (i - o_.candidates) % o_.beams, row = s_.row_of[beam];
    const int word = (i - o_.candidates) / o_.beams - 1;
    if (candidates_.count_of(beam) == 0) return {};
    const Hypothesis likeliest = candidates_.extend(beam, 0);
    if (word < 0) return with_end(s_, likeliest);
    if (row < 0 || candidates_.forced()) return {};
    const WordMatch match = s_.matches_of(beam)[word];
    if (match.next < 0 || match.next == likeliest.token || goes_on(beam, word, match.next))
      return {};
    return with_end(s_, candidates_.extend_by(beam, match.next, match.logit));
  }

  // The tokens of the candidate's whole words, and of the word that it has come furthest into.
  PF_SHARED int bank_of(const Hypothesis& h) const {
    const int row = s_.row_of[h.parent], count = h.length - 1;
    if (row < 0) return own_.forced_tokens;  // It ended in an earlier step.
    const int32_t* tokens = s_.history_of(h.parent) + s_.sentence.prompt_length;
    const WordMatch* match = s_.matches_of(h.parent);
    int whole = 0, partial = 0;
    for (int at = own_.force_words.first; at < own_.force_words.last; at += 1 + s_.words[at]) {
      const int size = s_.words[at];
      const int32_t* word = s_.words + at + 1;
      int matched = match++->matched;
      if (matched < size) {
        // A token that breaks a match may still go on with a shorter one.
        while (matched > 0 && word[matched] != h.token)
          matched = overlap(word, matched - 1, tokens, count);
        matched += word[matched] == h.token;
      }
      if (matched == size) {
        whole += size;
      } else if (matched > partial) {
        partial = matched;
      }
    }
    return whole + partial;
  }

  // Whether the steps that are left to the candidate suffice for the tokens that it lacks.
  PF_SHARED bool can_complete(const Hypothesis& h, int bank) const {
    const int left = h.ended ? 0 : own_.max_new_tokens - (o_.last_id >= 0) - h.length;
    return bank == own_.forced_tokens || own_.forced_tokens - bank <= left;
  }

  // Whether the candidate is unlikely to beat as many finished hypotheses as are wanted. Without
  // this, the lower banks would go on for twice as many steps.
  PF_SHARED bool is_beaten(const Hypothesis& h, int bank) const {
    if (h.ended || o_.early_stopping == EarlyStopping::kNever) return false;
    const float sum = h.score - kLeastCost * (own_.forced_tokens - bank);
    const float hope = sum / length_divisor(o_, own_, h.length);
    int better = 0;
    for (int i = 0; i < s_.progress->finished; ++i) better += s_.finished[i].score >= hope;
    return better >= o_.returned;
  }

  PF_SHARED BankedCandidate& ranked(int rank) const { return banked_[index_of(keys_[rank])]; }

  // The first beam goes to the highest bank, so that some hypothesis always gets all the words.
  // Each other beam guesses what a lacking token will cost, and takes the best candidate by that
  // guess. The paper's equal shares would give a narrow search only to the highest banks.
  PF_SHARED void allocate() const {
    int count = 0;
    while (count < count_ && keys_[count] != 0) ++count;
    for (int beam = 0, taken = 0; beam < o_.beams && taken < o_.candidates; ++taken) {
      const float cost = kMostCost * (o_.beams - beam) / o_.beams;
      int chosen = -1;
      float most = -kInfinity;
      for (int rank = 0; rank < count; ++rank) {
        const int bank = ranked(rank).bank;
        const float value = beam == 0 ? bank : score_of(keys_[rank]) + cost * bank;
        if (!ranked(rank).allocated && value > most) most = value, chosen = rank;
      }
      if (chosen < 0) break;
      ranked(chosen).allocated = true;
      beam += o_.rule == BeamRule::kV1 || !ranked(chosen).hypothesis.ended;
    }
    Hypothesis* out = s_.best;
    for (int rank = 0; rank < count; ++rank) {
      if (ranked(rank).allocated) *out++ = ranked(rank).hypothesis;
    }
    while (out < s_.best + o_.candidates) *out++ = {};
  }

  const Search& s_;
  const SearchOptions& o_;
  const SentenceOptions& own_;
  const Candidates& candidates_;
  int count_;
  BankedCandidate* banked_;
  uint64_t* keys_;
};

}  // namespace pf
