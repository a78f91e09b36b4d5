#include "core/runtime/draft.h"

#include <algorithm>

namespace pf {

// A step of a single sequence is bound by memory, so it can verify a few draft tokens almost for
// free. That is not so with experts, since each token reads other weights, nor on several ranks,
// where each token adds communication.
int max_drafts(const Backend& backend, int total_beams, const Stack& decoder) {
  const bool routes =
      std::any_of(decoder.sublayers.begin(), decoder.sublayers.end(),
                  [](auto& each) { return std::holds_alternative<Experts>(each.body); });
  return total_beams == 1 && !routes && decoder.split.world() == 1 ? backend.max_draft_tokens() : 0;
}

const int32_t* Drafts::list(Backend& backend, const Search& s, Pass& pass) {
  const Sentence& sentence = s.sentence[0];
  const int most = std::min(most_, s.sentence_options[0].max_new_tokens - sentence.step - 1);
  Sources::Tokens drafts{nullptr, 0};
  for (asked_ = 0; most > 0 && drafts.size == 0 && asked_ < sources_.size(); ++asked_) {
    drafts = sources_[asked_]->propose(s, most);
  }
  const int first = sentence.prompt_length - 1 + sentence.step;
  for (int row = 0; row <= drafts.size; ++row) {
    table_.add({.id = row == 0 ? s.live[0].token : drafts.data[row - 1],
                .slot = first + row,
                .place = sentence.continuation.at(sentence.step + row),
                .visible = first + row + 1,
                .memory_sequence = sentence.memory_start,
                .memory_visible = sentence.memory_length});
  }
  return table_.upload(backend, pass);
}

void Drafts::verified(int accepted) {
  for (size_t i = 0; i < asked_; ++i) sources_[i]->verified(i + 1 == asked_ ? accepted : 0);
}

}  // namespace pf
