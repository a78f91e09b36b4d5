#include "core/runtime/draft.h"

#include <algorithm>

namespace pf {

// On news text, the token after a match of one token is right a fifth of the time, which barely
// pays for its row; after a match of two, about half the time. So n matched tokens earn n - 1.
Sources::Tokens draft_tokens(Sources::Tokens history, Sources::Tokens source, int most) {
  const int32_t* end = history.data + history.size;
  Sources::Tokens best{end, 0};
  for (const auto& [text, size] : {source, history}) {
    for (int next = 2; next < size; ++next) {
      const int reach = std::min({most + 1, next, history.size});
      int matched = 0;
      while (matched < reach && text[next - 1 - matched] == end[-1 - matched]) ++matched;
      const int count = std::min(matched - 1, size - next);
      if (count > 0 && count >= best.size) best = {text + next, count};
    }
  }
  return best;
}

}  // namespace pf
