// Guesses at a sequence's next tokens, which one pass then checks along with its last one.
#pragma once

#include "core/runtime/sources.h"

namespace pf {

// What followed the latest of the longest earlier matches of the history's end, in the history or
// in `source`. It has at most `most` tokens, and lies in one of the two.
Sources::Tokens draft_tokens(Sources::Tokens history, Sources::Tokens source, int most);

}  // namespace pf
