// Drafts from a model that is cheaper to run: a copy of the decoder, or a smaller model.
#pragma once

#include "core/runtime/decoder_copy.h"
#include "core/runtime/draft.h"
#include "core/runtime/request.h"

namespace pf {

// Runs the copy or else the smaller model, for a request's only row. Returns null if there is
// neither, or if the smaller one cannot read the source. A copy works in the decoder's caches.
std::unique_ptr<DraftSource> run_ahead(Backend& backend, const Row& row,
                                       const std::optional<DecoderCopy>& copy,
                                       const std::vector<Stack>& smaller);

}  // namespace pf
