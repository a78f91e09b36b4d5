#include "core/search/select.h"

#include "core/search/candidates.h"

namespace pf {
namespace {

TopK top_k_of(const Search& s, Rows logits, int rows, int count) {
  return {.logits = logits,
          .rows = rows,
          .vocabulary = s.options.vocabulary,
          .count = count,
          .ids = s.top_ids,
          .values = s.top_values,
          .log_sum_exp = s.log_sum_exp};
}

}  // namespace

Processors::Processors(const SearchOptions& options,
                       const std::vector<SentenceOptions>& sentences) {
  for (const SentenceOptions& own : sentences) {
    penalties |= own.min_new_tokens > 0 || own.no_repeat_ngram_size > 0 ||
                 own.bad_words.size() > 0 || own.first_bad_words.size() > 0 || own.has_penalties();
    temperature |= own.temperature != 1 && !options.sample;  // `sample` applies its own.
  }
}

std::optional<TopK> plain_selection(const Search& s, Processors processors, Rows logits, int rows) {
  const SearchOptions& o = s.options;
  if (processors.penalties || processors.temperature || o.sample || tokens_for_floors(o) > 0 ||
      o.forced_words > 0)
    return {};
  return top_k_of(s, logits, rows, o.candidates);
}

void select_tokens(Backend& backend, const Search& s, Processors processors, Rows logits,
                   int rows) {
  const SearchOptions& o = s.options;
  const auto process = [&](Processor which) { backend.process_logits(which, s, logits, rows); };
  TopK top = top_k_of(s, logits, rows, 0);

  if (!s.processes_log_probabilities()) {
    if (processors.penalties) process(Processor::kPenalties);
    if (processors.temperature) process(Processor::kTemperature);
  } else {
    if (processors.temperature) process(Processor::kTemperature);
    if (processors.penalties) {
      backend.top_k(top);  // With a count of 0, this finds only the log-sum-exp.
      if (!o.renormalize) top.log_sum_exp = nullptr;
      process(Processor::kPenalties);
    }
  }
  if (o.sample) {
    return backend.sample({.logits = logits,
                           .rows = rows,
                           .vocabulary = o.vocabulary,
                           .draws = s.rows.draw,
                           .ids = s.top_ids,
                           .values = s.top_values,
                           .log_sum_exp = s.log_sum_exp,
                           .untempered = o.mean_scores});
  }
  if (o.forced_words > 0) process(Processor::kForcedWords);
  if (top.count = tokens_for_floors(o); top.count > 0) {
    backend.top_k(top);
    backend.set_floors(s);
    top.floors = s.rows.floor;
    top.log_sum_exp = nullptr;
  }
  top.count = o.candidates;
  backend.top_k(top);
}

}  // namespace pf
