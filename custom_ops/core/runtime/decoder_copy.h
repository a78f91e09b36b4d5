// A copy of a decoder whose large matrices have 4 bits, to draft for it. The copy's matrices lie
// in one block; all its other weights are the decoder's own.
#pragma once

#include "core/model/model.h"

namespace pf {

struct DecoderCopy {
  Stack stack;
  std::optional<Sketch> sketch;  // If there is one, it stands in for the stack's head.
  Buffer memory{};
  int64_t bytes = 0;
};

// Returns none if there is nothing to copy.
std::optional<DecoderCopy> copy_decoder(Backend& backend, const Stack& decoder);

}  // namespace pf
