// Prompt-lookup drafts: likely next tokens, which a step verifies in the same pass as its own
// token.
#pragma once

#include "core/runtime/sources.h"

namespace pf {

// Finds the longest earlier occurrence of the history's last tokens, in `source` or in the history,
// and the latest on a tie. Returns a view of the tokens that followed it, at max_tokens
// `max_tokens`.
Sources::Tokens draft_tokens(Sources::Tokens history, Sources::Tokens source, int max_tokens);

}  // namespace pf
