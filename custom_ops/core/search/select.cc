#include "core/search/select.h"

#include <algorithm>
#include <tuple>

#include "core/search/candidates.h"

namespace pf {
namespace {

TopK top_k_of(const SearchBatch& s, Rows logits, int rows, int count) {
  return {.logits = logits,
          .rows = rows,
          .vocabulary = s.options.vocabulary,
          .count = count,
          .ids = s.step.top_ids,
          .values = s.step.top_values,
          .log_sum_exp = s.step.log_sum_exp};
}

}  // namespace

bool select_alike(const SearchOptions& a, const SearchOptions& b) {
  const auto settings = [](const SearchOptions& o) {
    return std::tie(o.rule, o.beams, o.candidates, o.renormalize, o.sample, o.mean_scores);
  };
  return settings(a) == settings(b);
}

void include(SearchBatch& batch, const Search& search) {
  const SentenceOptions& own = search.own;
  if (batch.count++ == 0) batch.options = search.options;
  batch.max_length = std::max(batch.max_length, search.max_length());
  batch.penalties |= own.min_new_tokens > 0 || own.no_repeat_ngram_size > 0 ||
                     own.bad_words.size() > 0 || own.first_bad_words.size() > 0 ||
                     own.has_penalties();
  batch.temperature |= own.temperature != 1 && !search.options.sample;  // `sample` applies its own.
  batch.forced_words |= own.forced_words > 0;
}

std::optional<TopK> plain_selection(const SearchBatch& s, Rows logits, int rows) {
  const SearchOptions& o = s.options;
  if (s.penalties || s.temperature || o.sample || tokens_for_floors(o) > 0 || s.forced_words)
    return {};
  return top_k_of(s, logits, rows, o.candidates);
}

void select_tokens(Backend& backend, const SearchBatch& s, Rows logits, int rows) {
  const SearchOptions& o = s.options;
  const auto process = [&](Processor which) { backend.process_logits(which, s, logits, rows); };
  TopK top = top_k_of(s, logits, rows, 0);

  if (!o.processes_log_probabilities()) {
    if (s.penalties) process(Processor::kPenalties);
    if (s.temperature) process(Processor::kTemperature);
  } else {
    if (s.temperature) process(Processor::kTemperature);
    if (s.penalties) {
      backend.top_k(top);  // With a count of 0, this finds only the log-sum-exp.
      if (!o.renormalize) top.log_sum_exp = nullptr;
      process(Processor::kPenalties);
    }
  }
  if (o.sample) {
    return backend.sample({.logits = logits,
                           .rows = rows,
                           .vocabulary = o.vocabulary,
                           .draws = s.step.rows.draw,
                           .ids = s.step.top_ids,
                           .values = s.step.top_values,
                           .log_sum_exp = s.step.log_sum_exp,
                           .untempered = o.mean_scores});
  }
  if (s.forced_words) process(Processor::kForcedWords);
  if (top.count = tokens_for_floors(o); top.count > 0) {
    backend.top_k(top);
    backend.set_floors(s);
    top.floors = s.step.rows.floor;
    top.log_sum_exp = nullptr;
  }
  top.count = o.candidates;
  backend.top_k(top);
}

}  // namespace pf
