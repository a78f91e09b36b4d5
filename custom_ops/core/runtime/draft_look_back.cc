// Drafts that are copied from the text so far, or from the source: "prompt lookup".
#include <algorithm>

#include "core/runtime/draft.h"

namespace pf {
namespace {

class LookBack final : public DraftSource {
 public:
  LookBack(Sources::Tokens source, int fewest) : source_(source), fewest_(fewest) {}

  // Finds the longest earlier occurrence of the history's last tokens, and the latest on a tie.
  // On news text, a draft after a match of one token is right a fifth of the time, which barely
  // pays for verifying it; after a match of two, about half the time. So a match of n drafts n - 1.
  Sources::Tokens propose(const SearchBatch& batch, const Pass&, int most) override {
    const Search& s = batch.searches[0];
    const Sentence& sentence = s.sentence;
    const Sources::Tokens history{s.history + sentence.first_seen,
                                  sentence.prompt_length + s.progress->step - sentence.first_seen};
    const int32_t* end = history.data + history.size;
    Sources::Tokens best{end, 0};
    for (const auto& [text, size] : {source_, history}) {
      for (int next = 2; next < size; ++next) {
        const int max_match = std::min({most + 1, next, history.size});
        int matched = 0;
        while (matched < max_match && text[next - 1 - matched] == end[-1 - matched]) ++matched;
        const int count = std::min(matched - 1, size - next);
        if (count >= fewest_ && count >= best.size) best = {text + next, count};
      }
    }
    return best;
  }

 private:
  const Sources::Tokens source_;
  const int fewest_;
};

}  // namespace

// The source's ids mean the same to the decoder only if the two stacks share an embedding table.
std::unique_ptr<DraftSource> look_back(const Sources& sources, const std::vector<Stack>& stacks,
                                       int fewest) {
  const bool shared = sources.kind == Sources::Kind::kToEncode && !sources.floats &&
                      stacks[0].embedding->table.data == stacks[1].embedding->table.data &&
                      stacks[0].embedding->vocabulary == stacks[1].embedding->vocabulary;
  return std::make_unique<LookBack>(shared ? sources.of(0) : Sources::Tokens{nullptr, 0}, fewest);
}

}  // namespace pf
