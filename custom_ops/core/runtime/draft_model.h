// Drafts from a model that is cheaper to run: a copy of the decoder, or a smaller model.
#pragma once

#include "core/base/arena.h"
#include "core/runtime/draft.h"
#include "core/runtime/draft_budget.h"
#include "core/runtime/generation_request.h"

namespace pf {

// What drafting leaves for the next slice.
struct DraftState {
  struct Progress {
    DraftBudget budget;
    int32_t cached = 0;  // A smaller model's caches hold the history up to here.
  };

  Progress* progress;
  std::vector<KeyValues> caches;  // A smaller model's own.
};

DraftState lay_out_draft_state(const GenerationRequest& request, Arena& arena);

// Runs the request's draft model, or returns null if it has none that can read these sources. A
// copy of the decoder works in the decoder's `caches`.
std::unique_ptr<DraftSource> run_ahead(Backend& backend, const GenerationRequest& request,
                                       const DraftState& state,
                                       const std::vector<KeyValues>& caches);

}  // namespace pf
