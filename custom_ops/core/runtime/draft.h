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

  // Returns up to `most` tokens that may follow the history of beam 0. A source may overwrite what
  // the step is going to write: the search's rows, and the slots of these tokens and the one
  // before.
  virtual Sources::Tokens propose(const Search& s, int most) = 0;

  // The step has ended, and the search has chosen the first `accepted` tokens of the proposal.
  virtual void verified(int /*accepted*/) {}
};

// Proposes what followed the history's last tokens earlier, in the history or in the source, if
// the match is long enough for `fewest` drafts.
std::unique_ptr<DraftSource> look_back(const Sources& sources, const std::vector<Stack>& stacks,
                                       int fewest);

// The most drafts that a step of so many beams verifies.
int max_drafts(const Backend& backend, int total_beams, const Stack& decoder);

// The drafts of one call. A step takes those of the first source that has any.
class Drafts {
 public:
  explicit Drafts(int most) : most_(most), table_(most + 1) {}

  int most() const { return most_; }
  void add_source(std::unique_ptr<DraftSource> source) { sources_.push_back(std::move(source)); }

  // Points the pass at the sequence's last token and the drafts after it, and returns their ids.
  // This comes before the step is scheduled.
  const int32_t* list(Backend& backend, const Search& s, Pass& pass);
  void verified(int accepted);

 private:
  const int most_;
  std::vector<std::unique_ptr<DraftSource>> sources_;
  size_t asked_ = 0;  // How many of them this step has asked.
  PassTable table_;
};

}  // namespace pf
