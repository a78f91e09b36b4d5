// The middle of a step: the kernels that lead from the logits to each row's top tokens.
#pragma once

#include <optional>
#include <vector>

#include "core/kernels/backend.h"
#include "core/search/search.h"

namespace pf {

// Which logits processors any sentence needs. They leave the other sentences' logits as they are.
struct Processors {
  bool penalties = false, temperature = false;

  Processors(const SearchOptions& options, const std::vector<SentenceOptions>& sentences);
};

// If one top_k is all that select_tokens would run, returns its arguments.
std::optional<TopK> plain_selection(const Search& s, Processors processors, Rows logits, int rows);

// Fills the search's top_ids, top_values and log_sum_exp, and overwrites the logits.
void select_tokens(Backend& backend, const Search& s, Processors processors, Rows logits, int rows);

}  // namespace pf
