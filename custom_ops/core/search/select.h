// The middle of a step: the kernels that lead from the logits to each row's top tokens.
#pragma once

#include <optional>

#include "core/kernels/backend.h"
#include "core/search/search.h"

namespace pf {

// Whether two searches may be in one SearchBatch.
bool select_alike(const SearchOptions& a, const SearchOptions& b);

// Counts the search among the batch's, and notes the processors that it needs.
void include(SearchBatch& batch, const Search& search);

// If one top_k is all that select_tokens would run, returns its arguments.
std::optional<TopK> plain_selection(const SearchBatch& batch, Rows logits, int rows);

// Fills the step's top_ids, top_values and log_sum_exp, and overwrites the logits.
void select_tokens(Backend& backend, const SearchBatch& batch, Rows logits, int rows);

}  // namespace pf
