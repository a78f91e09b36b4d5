// pf_generate: the one generation loop.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/base/random.h"
#include "core/cache/recycler.h"
#include "core/runtime/decoder_copy.h"
#include "core/runtime/draft_model.h"
#include "core/runtime/prefill.h"
#include "core/runtime/search_state.h"
#include "core/search/select.h"

namespace pf {
namespace {

// Everything that a step leaves for the next one. The state lies in one block of memory, which the
// caller keeps between slices.
struct State {
  Search search;
  DraftState draft;
  std::vector<KeyValues> caches;
  int32_t* writers = nullptr;  // See SlotRecycler.
};

// Whether new keys reuse the slots of abandoned beams. That saves memory only on the CPU, where an
// untouched page costs nothing, and cannot be done in a caller's caches, whose layout is fixed.
bool recycles(const Job& job, const GenerationRequest& r) {
  const SearchOptions& o = r.options;
  return job.call.device == PF_CPU && o.beams > 1 && r.caches.list.empty() &&
         product({r.sources.sentences(), o.beams, o.max_length}) <= INT32_MAX;
}

State lay_out_state(const Job& job, const GenerationRequest& r, const Stack& decoder,
                    Arena& arena) {
  State state{.search = lay_out_search(r, arena),
              .draft = lay_out_draft_state(r, arena),
              .caches = r.caches.list};
  if (!state.caches.empty()) return state;
  const int memory_rows = r.sources.memory_start(r.sources.sentences());
  const int beams = state.search.total_beams(), positions = r.options.max_length - 1;
  const int pass_tokens = std::max(most_tokens_of_a_prompt(job.backend, decoder, r.sources),
                                   Backend::kMostTokensPerStep);
  const bool recycled = recycles(job, r);
  bool has_rings = false;
  for (const Attention* a : decoder.attentions()) {
    const int slots = slots_needed(*a, positions, pass_tokens);
    if (a->cross) {
      state.caches.emplace_back();
    } else if (int64_t{slots} * (recycled ? r.options.beams : 1) < positions) {
      // Each beam fills its own ring, while recycled beams touch about one sequence between them.
      state.caches.push_back(as_ring(lay_out_self_cache(*a, beams, slots, false, arena), slots));
      has_rings = true;
    } else {
      state.caches.push_back(lay_out_self_cache(*a, beams, positions, recycled, arena));
    }
  }
  if (recycled && has_rings) state.writers = arena.take<int32_t>({positions, beams});
  // These come last, since their size differs from call to call. The allocator hands out the same
  // block again, and if the other caches moved in it, their unused room would soon all be touched.
  KeyValues* cache = state.caches.data();
  for (const Attention* a : decoder.attentions()) {
    if (a->cross) *cache = lay_out_packed_cache(*a, memory_rows, arena);
    ++cache;
  }
  return state;
}

// Linux may be set to back all memory with huge pages, and then a generation's first token would
// take 2 MB in every layer's keys and values. So these start on small pages, and a huge page is
// touched only after as much has been used. A small state is not worth the system calls.
void start_caches_on_small_pages(const State& state, const Stack& decoder, int64_t state_bytes) {
  constexpr int64_t kHugePage = 2 << 20, kSmallState = 32 << 20;
  if (state_bytes < kSmallState) return;
  const int64_t page = sysconf(_SC_PAGESIZE);
  const KeyValues* cache = state.caches.data();
  for (const Attention* a : decoder.attentions()) {
    const KeyValues& own = *cache++;
    if (a->cross) continue;
    const auto keys = reinterpret_cast<intptr_t>(own.keys.data);
    const auto values = reinterpret_cast<intptr_t>(own.values.data);
    const int64_t bytes = std::min<int64_t>(values - keys, kHugePage);
    for (intptr_t start : {keys, values}) {
      madvise(reinterpret_cast<void*>(start - start % page), bytes, MADV_NOHUGEPAGE);
    }
  }
}

// A hash of the sizes that a state was laid out for. The kernels trust the indices in a state, so
// every slice must have the sizes of the first one.
uint64_t signature_of(const Job& job, const GenerationRequest& r) {
  uint64_t hash = std::hash<std::string_view>()(job.call.model);
  const auto add = [&](int64_t value) { hash = random_word(hash, value); };
  const SearchOptions& o = r.options;
  for (int size : {r.sources.sentences(), o.beams, o.returned, o.candidates,
                   static_cast<int>(o.rule), o.max_new_tokens, o.max_length, r.sources.capacity}) {
    add(size);
  }
  for (int b = 0; b < r.sources.sentences() && r.sources.capacity == 0; ++b) {
    for (int size :
         {r.sources.width, r.sources.length[b], r.sources.visible(b, 0), r.cached[b],
          r.sources.continuation(b).next_position, int{r.sources.has_embedded_prompts()}})
      add(size);
  }
  return hash;
}

// Fills the caches of every sentence in a first slice, and of the restarted ones in a later slice.
// The result is that of fill_from_prompts.
Rows prefill(Backend& backend, const std::vector<Stack>& stacks, const GenerationRequest& r,
             const State& state) {
  if (!r.state && r.sources.kind == Sources::Kind::kPrompts) {
    return fill_from_prompts(backend, stacks[0], r.sources, r.cached, r.options.beams,
                             state.caches);
  }
  std::vector<int32_t> all(r.sources.sentences());
  std::iota(all.begin(), all.end(), 0);
  fill_from_sources(backend, stacks, r.sources, r.state ? r.restart : all, state.caches);
  return {};
}

// If `begun` has data, the first step's tokens have come as far as the last attention.
void decode(const Job& job, const GenerationRequest& r, const std::vector<Stack>& stacks,
            const State& state, Rows begun, Deadline deadline) {
  Backend& backend = job.backend;
  const Stack& stack = stacks.back();
  Search s = state.search;
  upload_options(backend, r, s);
  Drafts drafts(max_drafts(backend, s.total_beams(), stack));
  if (drafts.most() > 0) {
    if (auto model = run_ahead(backend, r, state.draft, state.caches)) {
      // After a long match, the text guesses about as well as a model, and costs nothing.
      drafts.add_source(look_back(r.sources, stacks, 3));
      drafts.add_source(std::move(model));
    }
    drafts.add_source(look_back(r.sources, stacks, 1));
  }
  const int max_tokens = s.total_beams() + drafts.most();
  StackRunner decoder(backend, stack, max_tokens);
  const int64_t logit_stride = round_up(s.options.vocabulary, kPanel);
  const Rows logits{backend.temporary<float>(product({max_tokens, logit_stride})), logit_stride};
  const Processors processors(r.options, r.sentences);
  const float* vectors = r.sources.has_embedded_prompts() ? r.sources.vectors(backend) : nullptr;
  const bool recycled = recycles(job, r);
  SlotRecycler recycler(state.writers);

  Pass pass;
  pass.slot = s.rows.slot;
  pass.position = s.rows.position;
  pass.height_offset = s.rows.height_offset;
  pass.width_offset = s.rows.width_offset;
  pass.type = s.rows.type;
  const int32_t* ancestry = s.options.beams > 1 ? s.ancestry : nullptr;
  pass.self = {.sequence = s.rows.beam,
               .count = s.rows.visible,
               .max_keys = s.options.max_length,
               .ancestry = ancestry,
               .one_token_per_sequence = drafts.most() == 0};
  const int longest_source = std::max(r.sources.width, r.sources.capacity);
  pass.memory = {
      .sequence = s.rows.memory_start, .count = s.rows.memory_length, .max_keys = longest_source};
  pass.caches = state.caches;

  const auto step = [&] {
    const bool drafting = drafts.most() > 0 && !begun.data;
    const int32_t* tokens = drafting ? drafts.list(backend, s, pass) : s.rows.token;
    const int scheduled = backend.schedule(s);
    if (!drafting) pass.tokens = scheduled;
    if (recycled) recycler.assign(s, pass);
    pass.part = begun.data ? Pass::Part::kFromLastAttention : Pass::Part::kWhole;
    if (begun.data) {
      backend.normalize({.x = std::exchange(begun, {}),
                         .y = decoder.hidden(),
                         .rows = scheduled,
                         .width = stack.width});
    } else {
      decoder.embed(tokens, pass, vectors);
    }
    decoder.run(pass);
    // Drafts' rows wait in the logits until the search comes to them.
    const auto plain =
        pass.tokens == scheduled ? plain_selection(s, processors, logits, scheduled) : std::nullopt;
    decoder.project(0, pass.tokens, logits, plain ? &*plain : nullptr);
    // If the search chooses a draft token, that token's logits are the next step's, bit for bit.
    int row = 0;
    while (true) {
      if (!plain) select_tokens(backend, s, processors, {logits[row], logit_stride}, scheduled);
      backend.advance(s);
      row += scheduled;
      if (row == pass.tokens || s.sentence[0].done || s.live[0].token != tokens[row]) break;
      backend.schedule(s);
    }
    if (drafting) drafts.verified(row - scheduled);
  };
  const size_t signature = std::hash<std::string_view>()(job.call.model) + s.total_beams();
  repeat(backend, stack.split,
         {.step = step,
          .running = &s.progress->running,
          .pause_at_running = r.pause_at_running,
          .max_steps = s.options.max_new_tokens,
          .deadline = deadline,
          .signature = signature});
}

}  // namespace

void generate(const Job& job) {
  Backend& backend = job.backend;
  const std::vector<Stack> stacks = read_model(job.call, backend);
  const GenerationRequest r = read_generation_request(job, stacks);
  if (r.check_only) {
    write_limits(backend, r);
    if (r.copy_decoder) return write_decoder_copy(backend, stacks.back(), PF_STATE);
    backend.allocate(PF_STATE, tensor_like(PF_UINT8, {1}));
    return;
  }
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
  if (backend.is_host() && !r.state && r.caches.list.empty()) {
    start_caches_on_small_pages(state, stacks.back(), measure.used());
  }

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
  if (backend.is_host() && (!r.state || !r.restart.empty())) *state.draft.progress = {};
  const Rows begun = prefill(backend, stacks, r, state);
  copy.upload();
  if (progress.running > 0) {
    decode(job, r, stacks, state, begun, deadline);
    copy.download();
  }

  if (progress.not_finite) {
    fail(PF_NOT_FINITE,
         "the logits are NaN or infinite: a weight or an input is not finite, or the options ban "
         "every token or a forced word",
         stacks.back().cache_advice());
  }
  copy.write_outputs();
  if (!returns_state) backend.allocate(PF_STATE, tensor_like(PF_UINT8, {1}));
}

}  // namespace pf
