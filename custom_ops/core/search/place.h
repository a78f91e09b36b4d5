// What the decoder is told about a token, besides its id and its index in its sequence.
#pragma once

#include "core/base/basics.h"

namespace pf {

struct Place {
  int32_t position = 0;
  // An image's token has a height and a width too. These are their distances from `position`.
  int32_t height_offset = 0, width_offset = 0;
  int32_t type = 0;  // Its row in the embedding's table of types.
};

// How new tokens follow a prompt: they count on from one position, and keep the last one's type.
struct Continuation {
  Place last;  // That of the prompt's last token, which the first step reads.
  int32_t next_position = 1;

  PF_SHARED Place at(int step) const {
    return step == 0 ? last : Place{next_position + step - 1, 0, 0, last.type};
  }
};

}  // namespace pf
