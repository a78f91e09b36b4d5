// Prompt-lookup drafts: likely next tokens, which a step verifies in the pass that it runs anyway.
#pragma once

#include "core/runtime/sources.h"

namespace pf {

// Finds the longest earlier occurrence of the history's last tokens, in `source` or in the history,
// and the latest on a tie. Returns a view of up to `max_tokens` tokens that followed it.
Sources::Tokens draft_tokens(Sources::Tokens history, Sources::Tokens source, int max_tokens);

}  // namespace pf
