// Finds a sentence's best candidates. A candidate is a beam with one of its top tokens appended.
//
// Any one beam might supply all C of the best, but listing C tokens for each of K beams is
// quadratic. So a wide search lists a few tokens for each beam first. The C-th best of those
// candidates sets a floor, and the second listing leaves out every token below the floor.
#pragma once

#include <math.h>

#include "core/base/sort_key.h"
#include "core/search/search.h"

namespace pf {

// How many tokens each beam lists to set the floors, or 0 if the search is too narrow to gain.
PF_SHARED int tokens_for_floors(const SearchOptions& o) {
  return o.beams > 16 ? 4 * (o.candidates / o.beams) : 0;
}

// What the summed log-probability of a finished hypothesis is divided by.
PF_SHARED float length_divisor(const SearchOptions& o, const SentenceOptions& own, int length) {
  return powf(o.rule == BeamRule::kHuggingFace ? length : (5.0f + length) / 6, own.length_penalty);
}

// FasterTransformer adds this term to a finished score. PaddleNLP's rules add none.
PF_SHARED float diversity_term(const SearchOptions& o, const SentenceOptions& own, int token_rank) {
  return o.rule == BeamRule::kHuggingFace ? own.diversity_rate * (token_rank % o.beams) : 0;
}

// The candidates of this step, when top_k has listed `listed` tokens for each row.
// Candidate k * C + j is beam k with that beam's j-th likeliest token.
class Candidates {
 public:
  PF_SHARED Candidates(const Search& s, int listed) : s_(s), own_(s.own), listed_(listed) {
    const int step = s.progress->step;
    const bool last = step + 1 == own_.max_new_tokens && s.options.last_id >= 0;
    forced_ = step < own_.prefix.size() ? s.words[own_.prefix.first + step]
              : last                    ? s.options.last_id
              : step == 0               ? own_.first_id
                                        : -1;
  }

  PF_SHARED bool forced() const { return forced_ >= 0; }

  // Sorts the best C candidates to the front of the keys, and returns how many keys there are.
  template <class ThreadGroup>
  PF_SHARED int sort(ThreadGroup group) const {
    const SearchOptions& o = s_.options;
    int32_t* total = s_.candidate_count;
    if (group.rank == 0) *total = 0;
    group.sync();
    for (int k = group.rank; k < o.beams; k += group.size) {
      const int count = count_of(k);
      uint64_t* own_keys = keys() + group.add(total, count);
      for (int j = 0; j < count; ++j) {
        const float score = selection_score(extend(k, j));
        own_keys[j] = score > -kInfinity ? sort_key(score, k * o.candidates + j) : 0;
      }
    }
    group.sync();
    const int count = *total;
    group.sort(keys(), count, count < o.candidates ? count : o.candidates);
    return count;
  }

  // The candidate of a rank below C, or none. `count` is the result of `sort`.
  PF_SHARED Hypothesis at_rank(int rank, int count) const {
    const SearchOptions& o = s_.options;
    const int index = rank < count ? index_of(keys()[rank]) : -1;
    if (index < 0) return {};
    return extend(index / o.candidates, index % o.candidates);
  }

  // Candidates are selected by their score plus a term for diversity, which they do not keep.
  PF_SHARED float selection_score(const Hypothesis& h) const {
    const SearchOptions& o = s_.options;
    if (own_.diversity_rate == 0 || h.parent < 0) return h.score;
    if (o.rule != BeamRule::kHuggingFace) return h.score + own_.diversity_rate * h.token_rank;
    return h.score + diversity_term(o, own_, h.token_rank) * length_divisor(o, own_, h.length);
  }

  // A beam that has ended is its own only candidate, and a forced token leaves no choice either.
  PF_SHARED int count_of(int beam) const {
    const int row = s_.row_of[beam];
    if (row < 0) return s_.live[beam].ended;
    if (!(fabsf(s_.log_sum_exp[row]) < kInfinity)) {
      s_.progress->not_finite = 1;
      return 0;
    }
    if (forced()) return 1;
    int count = 0;
    while (count < listed_ && s_.top_ids[int64_t{row} * listed_ + count] >= 0) ++count;
    return count;
  }

  // The beam with its j-th token appended. A forced token has a log-probability of 0.
  PF_SHARED Hypothesis extend(int beam, int j) const {
    Hypothesis h = s_.live[beam];
    h.parent = beam;
    h.token_rank = j;
    h.token = h.ended ? s_.options.fill_id : forced_;
    h.log_probability = 0;
    if (h.ended) return h;
    if (const int64_t row = s_.row_of[beam]; !forced()) {
      const float logit = s_.top_values[row * listed_ + j];
      h.token = s_.top_ids[row * listed_ + j];
      h.log_probability = logit - s_.log_sum_exp[row];
      h.score += s_.options.mean_scores && !s_.options.sample ? logit : h.log_probability;
    }
    ++h.length;
    return h;
  }

  // The beam with any token appended. One that is not listed ranks last among its siblings.
  PF_SHARED Hypothesis extend_by(int beam, int token, float logit) const {
    const int64_t row = s_.row_of[beam];
    for (int j = 0; j < listed_; ++j) {
      if (s_.top_ids[row * listed_ + j] == token) return extend(beam, j);
    }
    const float log_probability = logit - s_.log_sum_exp[row];
    return {.score = s_.live[beam].score + log_probability,
            .length = s_.live[beam].length + 1,
            .token = token,
            .log_probability = log_probability,
            .parent = beam,
            .token_rank = listed_ - 1};
  }

 private:
  PF_SHARED uint64_t* keys() const { return s_.candidate_keys; }

  const Search& s_;
  const SentenceOptions& own_;
  int listed_;
  int forced_;  // The token that every beam must take in this step, or -1.
};

// Lowers the floors of a sentence's rows from infinity, after top_k has listed tokens_for_floors.
template <class ThreadGroup>
PF_SHARED void set_sentence_floors(const Search& s, ThreadGroup group) {
  const SearchOptions& o = s.options;
  const Candidates candidates(s, tokens_for_floors(o));
  if (s.progress->done || candidates.forced()) return;
  const Hypothesis last = candidates.at_rank(o.candidates - 1, candidates.sort(group));
  // A positive diversity rate favours unlikely tokens, and forced words unlikely beams, so then no
  // token can be left out.
  const bool keeps_all = s.own.diversity_rate > 0 || s.own.forced_words > 0;
  const float needed = keeps_all ? -kInfinity : candidates.selection_score(last);
  for (int beam = group.rank; beam < o.beams; beam += group.size) {
    const int row = s.row_of[beam];
    if (row < 0) continue;
    const float score = s.live[beam].score, origin = s.log_sum_exp[row];
    // The margin exceeds the rounding errors of this sum and of the one in `extend`.
    const float margin = 0x1p-20f * (1 + fabsf(needed) + fabsf(score) + fabsf(origin));
    s.rows.floor[row] = needed - score + origin - margin;
  }
}

}  // namespace pf
