// Chooses the sources of a lone row's drafts, and makes the decoder's copy once that is likely to
// pay.
#pragma once

#include "core/runtime/decoder_copy.h"
#include "core/runtime/draft.h"
#include "core/runtime/request.h"

namespace pf {

class Drafter {
 public:
  // Drafts come from the text alone, unless one of the next two is called.
  explicit Drafter(const std::vector<Stack>& stacks) : stacks_(stacks) {}
  void use_copy() { wants_copy_ = true; }
  void use_model(std::vector<Stack> smaller);

  bool is_copy_due(const Row& row) const;
  int64_t make_copy(Backend& backend);  // Returns its bytes.
  bool has_copy() const { return copy_.has_value(); }

  // Null if the back end verifies none. They hold on to the back end until `forget` is called.
  Drafts* drafts_for(Backend& backend, const Row& row);
  void forget() { drafts_.reset(); }

 private:
  const std::vector<Stack>& stacks_;
  std::vector<Stack> smaller_;
  bool wants_copy_ = false;
  std::optional<DecoderCopy> copy_;

  std::optional<Drafts> drafts_;
  int64_t serial_ = -1;  // Of the latest row.
  int64_t rows_ = 0;     // How many rows have asked.
};

}  // namespace pf
