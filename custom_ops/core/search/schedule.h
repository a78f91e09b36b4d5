// The start of a step: which beams run, and the token that each one feeds to the stack.
#pragma once

#include "core/base/random.h"
#include "core/search/search.h"

namespace pf {

PF_SHARED bool needs_row(const Search& s, int beam) {
  const Hypothesis& live = s.live[beam];
  return !s.progress->done && !live.ended && live.score > -kInfinity;
}

// Makes `beam` that `row` of the step. A GPU also gives rows to beams that need none: such a row
// sees no key and writes none.
PF_SHARED void fill_row(const Search& s, int beam, int row) {
  const Sentence& sentence = s.sentence;
  const SentenceOptions& own = s.own;
  const bool needed = needs_row(s, beam);
  const int step = s.progress->step, index = needed ? sentence.prompt_length - 1 + step : 0;
  s.row_of[beam] = needed ? row : -1;
  s.rows.token[row] = needed ? s.live[beam].token : s.options.fill_id;
  s.rows.index[row] = index;
  const Place place = needed ? sentence.continuation.at(step) : Place{};
  s.rows.position[row] = place.position;
  s.rows.height_offset[row] = place.height_offset;
  s.rows.width_offset[row] = place.width_offset;
  s.rows.type[row] = place.type;
  s.rows.sequence[row] = needed ? s.first_sequence + beam : -1;
  s.rows.visible[row] = needed ? index + 1 : 0;
  s.rows.memory_block[row] = sentence.memory_block;
  s.rows.memory_length[row] = needed ? sentence.memory_length : 0;
  const float uniform = (random_word(sentence.seed, step) >> 40) * 0x1p-24f;
  s.rows.draw[row] = {own.temperature, own.top_p, own.min_p, own.top_k, uniform};
  s.rows.floor[row] = kInfinity;
}

}  // namespace pf
