#include "core/runtime/draft.h"

#include <algorithm>

namespace pf {

// On news text, a draft after a match of one token is right a fifth of the time, which barely pays
// for verifying it; after a match of two, about half the time. So a match of n drafts n - 1 tokens.
Sources::Tokens draft_tokens(Sources::Tokens history, Sources::Tokens source, int max_tokens) {
  const int32_t* end = history.data + history.size;
  Sources::Tokens best{end, 0};
  for (const auto& [text, size] : {source, history}) {
    for (int next = 2; next < size; ++next) {
      const int max_match = std::min({max_tokens + 1, next, history.size});
      int matched = 0;
      while (matched < max_match && text[next - 1 - matched] == end[-1 - matched]) ++matched;
      const int count = std::min(matched - 1, size - next);
      if (count > 0 && count >= best.size) best = {text + next, count};
    }
  }
  return best;
}

}  // namespace pf
