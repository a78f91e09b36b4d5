// Decides how far a model drafts, from what its drafts have cost and gained in this generation.
// Costs are measured by the clock, in plain steps: those that verify nothing. So drafting ends by
// itself where arithmetic or a long context makes it dear, and where the drafts are often wrong.
#pragma once

#include <algorithm>

namespace pf {

class DraftBudget {
 public:
  // Whether this step drafts. The first to ask does not, since it is timed.
  bool begin_step() { return plain_seconds_ > 0 && --pause_left_ < 0; }

  // The chance that the search chooses a draft to which its model gives this probability.
  float chance(float probability) const {
    return std::max(0.0f, 1 - doubt(probability) * misses_ / doubts_);
  }

  // Whether one more draft pays, after drafts that are all chosen with the chance `reach`.
  bool pays(float reach) const { return reach * hit_rate() * token_cost() > draft_cost_; }

  void record_draft(float probability, bool chosen) {
    doubts_ = kKept * doubts_ + doubt(probability);
    misses_ = kKept * misses_ + !chosen;
    tries_ = kKept * tries_ + 1;
  }

  // A step has spent `drafting` seconds on so many drafts, and then `verifying` on the rest.
  void end_step(int drafts, float drafting, float verifying) {
    if (drafts == 0) {
      plain_seconds_ = plain_seconds_ > 0 ? follow(plain_seconds_, verifying) : verifying;
      return;
    }
    plain_seconds_ = std::min(plain_seconds_, verifying);
    draft_cost_ = follow(draft_cost_, ((drafting + verifying) / plain_seconds_ - 1) / drafts);
    // Drafts that do not pay are tried again after ever longer pauses, since the text may change.
    const bool paid = kMargin * hit_rate() > draft_cost_;
    pause_left_ = pause_ = paid ? 0 : std::clamp(2 * pause_, kShortestPause, kLongestPause);
  }

 private:
  static constexpr float kKept = 0.98f;   // The sums describe about the last 50 drafts.
  static constexpr float kMargin = 0.9f;  // The drafts after a miss or an end are wasted too.
  static constexpr int kShortestPause = 2, kLongestPause = 256;
  static constexpr int kUsualDrafts = 5;

  // Misses are about in proportion to this. A model that is sure can still be wrong.
  static float doubt(float probability) { return 1.05f - probability; }

  // Another process can make a step take any time, so one sample moves an estimate only so far.
  static float follow(float estimate, float sample) {
    return (estimate + std::min(sample, 3 * estimate)) / 2;
  }

  float hit_rate() const { return 1 - misses_ / tries_; }

  // What a token costs with the best fixed number of drafts, which is what one more token saves.
  float token_cost() const {
    float best = 1, tokens = 1, reach = 1;
    for (int drafts = 1; drafts <= kUsualDrafts; ++drafts) {
      reach *= hit_rate();
      tokens += reach;
      best = std::min(best, (1 + drafts * draft_cost_) / tokens);
    }
    return best;
  }

  // The sums start as if ten drafts had gone as they do with the copy of a trained decoder.
  float doubts_ = 3, misses_ = 1, tries_ = 10;
  float draft_cost_ = 0.3f;  // What a draft adds to a step: to make it, and to verify it.
  float plain_seconds_ = 0;
  int pause_ = 0, pause_left_ = 0;
};

}  // namespace pf
