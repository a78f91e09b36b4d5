// Fills the decoder's caches before its first step: from the encoder, or from the prompts.
//
// The work goes in passes of bounded size, so buffers stay small and a caller can be interrupted.
// Each function skips the `done` units of an earlier call and returns how many are done now. It
// makes at least one pass.
#pragma once

#include "core/cache/layouts.h"
#include "core/model/stack.h"
#include "core/runtime/sources.h"

namespace pf {

// A unit is one of the `sentences`.
int fill_from_sources(Backend& backend, const std::vector<Stack>& stacks, const Sources& sources,
                      const std::vector<int32_t>& sentences, const std::vector<KeyValues>& caches,
                      int done = 0, Deadline deadline = {});

// A unit is a token. Of prompt b, those from cached[b] on go into sequence b * beams, but for the
// last, which the first step reads: no logits are computed here.
int fill_from_prompts(Backend& backend, const Stack& decoder, const Sources& sources,
                      const std::vector<int32_t>& cached, int beams,
                      const std::vector<KeyValues>& caches, int done, Deadline deadline);

int prompt_units(const Sources& sources, const std::vector<int32_t>& cached);

}  // namespace pf
