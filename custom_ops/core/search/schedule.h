// The start of a step: which beams run, and the token that each one feeds to the stack.
#pragma once

#include "core/base/random.h"
#include "core/search/search.h"

namespace pf {

PF_SHARED bool needs_row(const Search& s, int beam) {
  const Hypothesis& live = s.live[beam];
  return !s.sentence[beam / s.options.beams].done && !live.ended && live.score > -kInfinity;
}

// Makes `beam` that `row` of the step. A GPU also gives rows to beams that need none: such a row
// sees no key and writes none.
PF_SHARED void fill_row(const Search& s, int beam, int row) {
  const Sentence& sentence = s.sentence[beam / s.options.beams];
  const SentenceOptions& own = s.sentence_options[beam / s.options.beams];
  const bool needed = needs_row(s, beam);
  const int slot = needed ? sentence.prompt_length - 1 + sentence.step : 0;
  s.row_of[beam] = needed ? row : -1;
  if (needed) s.ancestry_of(beam)[slot] = beam;
  s.rows.token[row] = needed ? s.live[beam].token : s.options.fill_id;
  s.rows.slot[row] = slot;
  const Place place = needed ? sentence.continuation.at(sentence.step) : Place{};
  s.rows.position[row] = place.position;
  s.rows.height_offset[row] = place.height_offset;
  s.rows.width_offset[row] = place.width_offset;
  s.rows.type[row] = place.type;
  s.rows.beam[row] = needed ? beam : -1;
  s.rows.visible[row] = needed ? slot + 1 : 0;
  s.rows.memory_start[row] = sentence.memory_start;
  s.rows.memory_length[row] = needed ? sentence.memory_length : 0;
  const float uniform = (random_word(sentence.seed, sentence.step) >> 40) * 0x1p-24f;
  s.rows.draw[row] = {own.temperature, own.top_p, own.min_p, own.top_k, uniform};
  s.rows.floor[row] = kInfinity;
}

}  // namespace pf
