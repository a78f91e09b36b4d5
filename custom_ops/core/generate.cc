// pf_generate: the one generation loop.
#include <algorithm>
#include <numeric>

#include "core/prefill.h"
#include "core/search_rules.h"
#include "core/search_state.h"

namespace pf {
namespace {

// All that a step leaves for the next one. It lies in one block, which a paused caller keeps.
struct State {
  Search search;
  std::vector<KeyValues> caches;
};

// [position, head, slot, element], so memory for positions that are never reached stays untouched.
KeyValues lay_out_self_cache(const Attention& a, const Search& s, Arena& arena) {
  const int64_t d = a.head_size, head = d * s.slots();
  const int64_t all_heads = product({a.cache_heads, head}) + kStridePadding;
  float* keys = arena.take<float>({s.options.max_tokens - 1, all_heads});
  float* values = arena.take<float>({s.options.max_tokens - 1, all_heads});
  return float32_cache(a, keys, values, d, head, all_heads);
}

State lay_out_state(const GenerationRequest& r, const Stack& decoder, Arena& arena) {
  State state{lay_out_search(r, arena), r.caches.list};
  if (!state.caches.empty()) return state;
  const int memory_rows = r.sources.memory_start(r.sources.sentences());
  for (const Attention* a : decoder.attentions()) {
    state.caches.push_back(a->cross ? lay_out_packed_cache(*a, memory_rows, arena)
                                    : lay_out_self_cache(*a, state.search, arena));
  }
  return state;
}

// The kernels trust the indices in a state, so a slice must have every size of the first one.
uint64_t signature_of(const Job& job, const GenerationRequest& r) {
  uint64_t hash = std::hash<std::string_view>()(job.call.model);
  const auto add = [&](int64_t value) { hash = random_word(hash, value); };
  const SearchOptions& o = r.options;
  for (int size : {r.sources.sentences(), o.beams, o.offers, static_cast<int>(o.rule),
                   o.max_new_tokens, o.max_tokens, r.sources.seats}) {
    add(size);
  }
  for (int b = 0; b < r.sources.sentences() && r.sources.seats == 0; ++b) {
    for (int size : {r.sources.width, r.sources.length[b], r.cached[b]}) add(size);
  }
  return hash;
}

// Goes on filling the caches from where `filled` stands. Returns whether they are ready.
bool prefill(Backend& backend, const std::vector<Stack>& stacks, const GenerationRequest& r,
             const State& state, int32_t& filled, Deadline deadline) {
  if (r.sources.kind == Sources::Kind::kPrompts) {
    filled = fill_from_prompts(backend, stacks[0], r.sources, r.cached, r.options.beams,
                               state.caches, filled, deadline);
    return filled == prompt_units(r.sources, r.cached);
  }
  std::vector<int32_t> all(r.sources.sentences());
  std::iota(all.begin(), all.end(), 0);
  filled = fill_from_sources(backend, stacks, r.sources, all, state.caches, filled, deadline);
  fill_from_sources(backend, stacks, r.sources, r.restart, state.caches);
  return filled == r.sources.sentences();
}

// Which kernels lie between the logits and the offers. A sentence that needs none is not changed.
struct Edits {
  bool constrain = false, temper = false;

  explicit Edits(const GenerationRequest& r) {
    for (const SentenceOptions& own : r.sentences) {
      constrain |= own.min_new_tokens > 0 || own.no_repeat_ngram_size > 0 ||
                   own.bad_words.size() > 0 || own.penalises();
      temper |= own.temperature != 1 && !r.options.sample;
    }
  }
};

void select_tokens(Backend& backend, const Search& s, Edits edits, Rows logits, int rows) {
  const SearchOptions& o = s.options;
  const bool normalised_first = s.edits_log_probabilities();
  float* log_sum_exp = s.log_sum_exp;
  if (edits.temper && normalised_first) backend.edit(Edit::kTemper, s, logits, rows);
  if (edits.constrain) {
    if (normalised_first) {
      backend.top_k({logits, rows, o.vocabulary, 0, nullptr, nullptr, log_sum_exp});
      if (!o.renormalize) log_sum_exp = nullptr;
    }
    backend.edit(Edit::kConstrain, s, logits, rows);
  }
  if (edits.temper && !normalised_first) backend.edit(Edit::kTemper, s, logits, rows);
  if (o.sample) {
    backend.sample({logits, rows, o.vocabulary, s.rows.draw, s.top_ids, s.top_values, log_sum_exp});
  } else {
    backend.top_k({logits, rows, o.vocabulary, o.offers, s.top_ids, s.top_values, log_sum_exp});
  }
}

void decode(const Job& job, const GenerationRequest& r, const Stack& stack, const State& state,
            Deadline deadline) {
  Backend& backend = job.backend;
  Search s = state.search;
  give_options(backend, r, s);
  StackRunner decoder(backend, stack, s.slots());
  const int64_t logit_stride = round_up(s.options.vocabulary, kPanel);
  const Rows logits{backend.temporary<float>(product({s.slots(), logit_stride})), logit_stride};
  const Edits edits(r);

  Pass pass;
  pass.place = pass.position = s.rows.position;
  const int32_t* ancestry = s.options.beams > 1 ? s.ancestry : nullptr;
  pass.self = {s.rows.slot, s.rows.visible, s.options.max_tokens, ancestry, {}};
  pass.self.alone = true;
  const int longest_source = std::max(r.sources.width, r.sources.seats);
  pass.memory = {s.rows.memory_start, s.rows.memory_length, longest_source, nullptr, {}};
  pass.caches = state.caches;

  const auto step = [&] {
    pass.rows = backend.schedule(s);
    decoder.embed(s.rows.token, pass);
    decoder.run(pass);
    decoder.project(0, pass.rows, logits);
    select_tokens(backend, s, edits, logits, pass.rows);
    backend.advance(s);
  };
  const size_t signature = std::hash<std::string_view>()(job.call.model) + s.slots();
  repeat(backend, stack.split,
         {step, &s.progress->running, r.pause_at_running, s.options.max_new_tokens, deadline,
          signature});
}

}  // namespace

void generate(const Job& job) {
  Backend& backend = job.backend;
  const std::vector<Stack> stacks = read_model(job.call, backend);
  const GenerationRequest r = read_generation_request(job, stacks);
  const Deadline deadline = end_of_slice(stacks.back().split, r.slice_ms);

  Arena measure;
  lay_out_state(r, stacks.back(), measure);
  const Tensor like = tensor_like(PF_UINT8, {measure.used()});
  if (r.state) {
    require(r.state->dtype == PF_UINT8 && has_shape(*r.state, {measure.used()}), "the state is ",
            *r.state, "; this request's is ", like);
  }
  const bool returns_state = r.may_pause() && !r.state;
  Arena arena(r.state ? r.state->data
                      : backend.allocate(returns_state ? int{PF_STATE} : PF_SCRATCH, like));
  const State state = lay_out_state(r, stacks.back(), arena);

  SearchCopy copy(backend, r, state.search);
  Progress& progress = copy.progress();
  if (r.state) {
    copy.download();
    require(progress.signature == signature_of(job, r),
            "the state is not from a slice with this model and these sizes");
    for (int b : r.restart) copy.start(b);
  } else {
    progress.signature = signature_of(job, r);
    for (int b = 0; b < r.sources.sentences(); ++b) copy.start(b);
  }
  const bool ready = prefill(backend, stacks, r, state, progress.filled, deadline);
  copy.upload();
  if (ready && progress.running > 0) {
    decode(job, r, stacks.back(), state, deadline);
    copy.download();
  }

  if (progress.not_finite) {
    fail(PF_NOT_FINITE,
         "the logits are NaN or infinite: a weight or an input is not finite, or the options ban "
         "every token");
  }
  copy.write_outputs();
  if (!returns_state) backend.allocate(PF_STATE, tensor_like(PF_UINT8, {1}));
}

}  // namespace pf
