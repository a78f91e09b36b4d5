// Drafts: likely next tokens of a lone sequence, which a step verifies in the pass that it runs
// anyway. They decide how many tokens a step makes, and never which.
#pragma once

#include <memory>

#include "core/model/stack.h"
#include "core/runtime/sources.h"
#include "core/search/search.h"

namespace pf {

class DraftSource {
 public:
  virtual ~DraftSource() = default;

  // Returns up to `most` tokens that may follow the history of the batch's one beam. A source may
  // overwrite what the step is going to write: its rows, and the slots of these tokens and the one
  // before. `step` has the decoder's caches and slot tables.
  virtual Sources::Tokens propose(const SearchBatch& batch, const Pass& step, int most) = 0;

  // The step has ended, and the search has chosen the first `accepted` tokens of the proposal.
  virtual void verified(int /*accepted*/) {}
};

// Proposes what followed the history's last tokens earlier, in the history or in the source, if
// the match is long enough for `fewest` drafts.
std::unique_ptr<DraftSource> look_back(const Sources& sources, const std::vector<Stack>& stacks,
                                       int fewest);

// The most drafts that a step of a lone sequence verifies.
int max_drafts(const Backend& backend, const Stack& decoder);

// The drafts of one row. A step takes those of the first source that has any.
class Drafts {
 public:
  explicit Drafts(int most) : most_(most) {}

  int most() const { return most_; }
  void add_source(std::unique_ptr<DraftSource> source) { sources_.push_back(std::move(source)); }

  // This comes before the step is scheduled.
  Sources::Tokens propose(const SearchBatch& batch, const Pass& step);
  void verified(int accepted);

 private:
  const int most_;
  std::vector<std::unique_ptr<DraftSource>> sources_;
  size_t asked_ = 0;  // How many of them this step has asked.
};

}  // namespace pf
