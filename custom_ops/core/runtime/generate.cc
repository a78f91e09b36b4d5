// pf_generate: the one generation loop.
#include <algorithm>
#include <numeric>

#include "core/base/random.h"
#include "core/cache/recycler.h"
#include "core/runtime/draft.h"
#include "core/runtime/prefill.h"
#include "core/runtime/search_state.h"
#include "core/search/select.h"

namespace pf {
namespace {

// All that a step leaves for the next one. It lies in one block, which a paused caller keeps.
struct State {
  Search search;
  std::vector<KeyValues> caches;
};

// On a GPU untouched memory is spent all the same, and a caller's caches have their own layout.
bool recycles(const Job& job, const GenerationRequest& r) {
  const SearchOptions& o = r.options;
  return job.call.device == PF_CPU && o.beams > 1 && r.caches.list.empty() &&
         product({r.sources.sentences(), o.beams, o.max_length}) <= INT32_MAX;
}

State lay_out_state(const Job& job, const GenerationRequest& r, const Stack& decoder,
                    Arena& arena) {
  State state{lay_out_search(r, arena), r.caches.list};
  if (!state.caches.empty()) return state;
  const int memory_rows = r.sources.memory_start(r.sources.sentences());
  for (const Attention* a : decoder.attentions()) {
    state.caches.push_back(a->cross ? lay_out_packed_cache(*a, memory_rows, arena)
                                    : lay_out_self_cache(*a, state.search.total_beams(),
                                                         r.options.max_length - 1, recycles(job, r),
                                                         arena));
  }
  return state;
}

// The kernels trust the indices in a state, so a slice must have every size of the first one.
uint64_t signature_of(const Job& job, const GenerationRequest& r) {
  uint64_t hash = std::hash<std::string_view>()(job.call.model);
  const auto add = [&](int64_t value) { hash = random_word(hash, value); };
  const SearchOptions& o = r.options;
  for (int size : {r.sources.sentences(), o.beams, o.candidates, static_cast<int>(o.rule),
                   o.max_new_tokens, o.max_length, r.sources.capacity}) {
    add(size);
  }
  for (int b = 0; b < r.sources.sentences() && r.sources.capacity == 0; ++b) {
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

// A lone sequence checks guessed tokens in the rows that its step has to spare. Not with experts,
// of which each row reads its own, nor on several ranks, where rows cost communication.
int max_drafts(const Backend& backend, const Search& s, const Stack& stack) {
  const bool routes = std::any_of(stack.sublayers.begin(), stack.sublayers.end(), [](auto& each) {
    return std::holds_alternative<Experts>(each.body);
  });
  return s.total_beams() == 1 && !routes && stack.split.world() == 1 ? backend.max_draft_tokens()
                                                                     : 0;
}

// Lists the scheduled row, and after it the drafts.
void add_drafts(PassTable& table, const Search& s, Sources::Tokens source, int most) {
  const Sentence& sentence = s.sentence[0];
  const int left = s.sentence_options[0].max_new_tokens - sentence.step - 1;
  const int first = s.rows.position[0];
  const auto [ids, count] = draft_tokens({s.history, first + 1}, source, std::min(most, left));
  for (int row = 0; row <= count; ++row) {
    table.add({row == 0 ? s.rows.token[0] : ids[row - 1], first + row, first + row, 0,
               first + row + 1, sentence.memory_start, sentence.memory_length});
  }
}

// A source's ids mean the same to the decoder only if the two stacks share their table.
Sources::Tokens source_to_copy(const Sources& sources, const std::vector<Stack>& stacks) {
  const bool shared = sources.kind == Sources::Kind::kToEncode && !sources.floats &&
                      stacks[0].embedding->table.data == stacks[1].embedding->table.data &&
                      stacks[0].embedding->vocabulary == stacks[1].embedding->vocabulary;
  return shared ? sources.of(0) : Sources::Tokens{nullptr, 0};
}

void decode(const Job& job, const GenerationRequest& r, const std::vector<Stack>& stacks,
            const State& state, Deadline deadline) {
  Backend& backend = job.backend;
  const Stack& stack = stacks.back();
  Search s = state.search;
  upload_options(backend, r, s);
  const int drafts = max_drafts(backend, s, stack), max_tokens = s.total_beams() + drafts;
  StackRunner decoder(backend, stack, max_tokens);
  const int64_t logit_stride = round_up(s.options.vocabulary, kPanel);
  const Rows logits{backend.temporary<float>(product({max_tokens, logit_stride})), logit_stride};
  const Processors processors(r.options, r.sentences);
  const Sources::Tokens source = source_to_copy(r.sources, stacks);
  PassTable table(max_tokens);
  const bool recycled = recycles(job, r);
  SlotRecycler recycler;

  Pass pass;
  pass.slot = pass.position = s.rows.position;
  const int32_t* ancestry = s.options.beams > 1 ? s.ancestry : nullptr;
  pass.self = {s.rows.beam, s.rows.visible, s.options.max_length, ancestry, {}};
  const int longest_source = std::max(r.sources.width, r.sources.capacity);
  pass.self.one_token_per_sequence = drafts == 0;
  pass.memory = {s.rows.memory_start, s.rows.memory_length, longest_source, nullptr, {}};
  pass.caches = state.caches;

  const auto step = [&] {
    const int scheduled = pass.tokens = backend.schedule(s);
    const int32_t* tokens = s.rows.token;
    if (recycled) recycler.assign(s, pass);
    if (drafts > 0) {
      add_drafts(table, s, source, drafts);
      tokens = table.upload(backend, pass);
    }
    decoder.embed(tokens, pass);
    decoder.run(pass);
    decoder.project(0, pass.tokens, logits);
    // A right guess's row is the very row that the next step would compute, bit for bit.
    for (int row = 0;;) {
      select_tokens(backend, s, processors, {logits[row], logit_stride}, scheduled);
      backend.advance(s);
      row += scheduled;
      if (row == pass.tokens || s.sentence[0].done || s.live[0].token != tokens[row]) break;
      backend.schedule(s);
    }
  };
  const size_t signature = std::hash<std::string_view>()(job.call.model) + s.total_beams();
  repeat(backend, stack.split,
         {step, &s.progress->running, r.pause_at_running, s.options.max_new_tokens, deadline,
          signature});
}

}  // namespace

void generate(const Job& job) {
  Backend& backend = job.backend;
  const std::vector<Stack> stacks = read_model(job.call, backend);
  const GenerationRequest r = read_generation_request(job, stacks);
  if (r.check_only) return write_limits(backend, r);
  const Deadline deadline = end_of_slice(stacks.back().split, r.slice_ms);

  Arena measure;
  lay_out_state(job, r, stacks.back(), measure);
  const Tensor like = tensor_like(PF_UINT8, {measure.used()});
  if (r.state) {
    require(r.state->dtype == PF_UINT8 && has_shape(*r.state, {measure.used()}), "the state is ",
            *r.state, "; this request's is ", like);
  }
  const bool returns_state = r.may_pause() && !r.state;
  Arena arena(r.state ? r.state->data
                      : backend.allocate(returns_state ? int{PF_STATE} : PF_SCRATCH, like));
  const State state = lay_out_state(job, r, stacks.back(), arena);

  HostSearch copy(backend, r, state.search);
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
    decode(job, r, stacks, state, deadline);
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
