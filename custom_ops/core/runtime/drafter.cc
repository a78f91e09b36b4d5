#include "core/runtime/drafter.h"

#include "core/runtime/draft_model.h"

namespace pf {
namespace {

// Making the copy takes up to 50 steps, and it saves a third of each later one. A process that
// makes one short reply would lose by it, so a model's first row waits for this many tokens.
constexpr int kFirstTokens = 128;
constexpr int kFewestTokens = 16;  // A later row makes the copy if it may have this many.

}  // namespace

void Drafter::use_model(std::vector<Stack> smaller) {
  const Stack& decoder = stacks_.back();
  const Sources::Kind kind = kind_of_sources(stacks_);
  require(kind_of_sources(smaller) == kind &&
              smaller[0].split.world() * smaller.back().split.world() == 1,
          "the draft model must be whole, and start from the same kind of source as the model");
  require(smaller.back().vocabulary() == decoder.vocabulary(), "the draft model has ",
          smaller.back().vocabulary(), " tokens; it must have the model's ", decoder.vocabulary());
  require(kind != Sources::Kind::kToEncode ||
              smaller[0].embedding->vocabulary == stacks_[0].embedding->vocabulary,
          "the draft model's encoder must have the model's vocabulary");
  require(kind != Sources::Kind::kEncoded || smaller[0].memory_width == decoder.memory_width,
          "the draft model must read a memory of the model's width");
  smaller_ = std::move(smaller);
}

bool Drafter::is_copy_due(const Row& row) const {
  if (!wants_copy_ || !drafts_ || drafts_->most() == 0) return false;
  const bool delays_first_token = row.request.delivery == Delivery::kTokens && row.delivered == 0;
  return row.progress.step >= kFirstTokens ||
         (rows_ > 1 && row.search.own.max_new_tokens >= kFewestTokens && !delays_first_token);
}

int64_t Drafter::make_copy(Backend& backend) {
  try {
    copy_ = copy_decoder(backend, stacks_.back());
  } catch (const Error& error) {
    if (error.status != PF_OUT_OF_MEMORY) throw;
  }
  wants_copy_ = false;
  forget();
  return copy_ ? copy_->bytes : 0;
}

Drafts* Drafter::drafts_for(Backend& backend, const Row& row) {
  if (std::exchange(serial_, row.serial) != row.serial) forget(), ++rows_;
  if (!drafts_) {
    Drafts drafts(max_drafts(backend, stacks_.back()));
    const Sources& sources = row.request.sources;
    if (drafts.most() > 0) {
      if (auto model = run_ahead(backend, row, copy_, smaller_)) {
        // After a long match, the text guesses about as well as a model, and costs nothing.
        drafts.add_source(look_back(sources, stacks_, 3));
        drafts.add_source(std::move(model));
      }
      drafts.add_source(look_back(sources, stacks_, 1));
    }
    drafts_.emplace(std::move(drafts));
  }
  return drafts_->most() > 0 ? &*drafts_ : nullptr;
}

}  // namespace pf
