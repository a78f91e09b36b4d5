#include "core/runtime/draft.h"

#include <algorithm>

namespace pf {

// A step of a single sequence is bound by memory, so it can verify a few draft tokens almost for
// free. That is not so with experts, since each token reads other weights, nor on several ranks,
// where each token adds communication.
int max_drafts(const Backend& backend, const Stack& decoder) {
  const bool routes =
      std::any_of(decoder.sublayers.begin(), decoder.sublayers.end(),
                  [](auto& each) { return std::holds_alternative<Experts>(each.body); });
  return !routes && decoder.split.world() == 1 ? backend.max_draft_tokens() : 0;
}

Sources::Tokens Drafts::propose(const SearchBatch& batch, const Pass& step) {
  const Search& s = batch.searches[0];
  const int most = std::min(most_, s.own.max_new_tokens - s.progress->step - 1);
  Sources::Tokens drafts{nullptr, 0};
  for (asked_ = 0; most > 0 && drafts.size == 0 && asked_ < sources_.size(); ++asked_) {
    drafts = sources_[asked_]->propose(batch, step, most);
  }
  return drafts;
}

void Drafts::verified(int accepted) {
  for (size_t i = 0; i < asked_; ++i) sources_[i]->verified(i + 1 == asked_ ? accepted : 0);
}

}  // namespace pf
