#include "core/runtime/prefill.h"

#include <algorithm>

namespace pf {
namespace {

// The caller's encoder output is read in place, so keys and values are computed for its padding
// too. No token ever attends to them.
void fill_from_memory(Backend& backend, const Stack& decoder, const Sources& sources,
                      const std::vector<KeyValues>& caches) {
  PassTable table;
  for (int b = 0; b < sources.sentences(); ++b) {
    for (int t = 0; t < sources.width; ++t) {
      table.add({.slot = t, .memory_sequence = sources.memory_start(b)});
    }
  }
  Pass pass;
  table.upload(backend, pass);
  const Rows memory{backend.as_float32("the encoder output", *sources.floats),
                    decoder.memory_width};
  MemoryWriter(backend, decoder, pass.tokens)
      .write(memory, pass.tokens, pass.memory.sequence, pass.slot, caches);
}

}  // namespace

void fill_from_sources(Backend& backend, const std::vector<Stack>& stacks, const Sources& sources,
                       const std::vector<int32_t>& sentences,
                       const std::vector<KeyValues>& caches) {
  if (sentences.empty()) return;
  if (sources.kind == Sources::Kind::kEncoded) {
    return fill_from_memory(backend, stacks.back(), sources, caches);
  }
  // A pass takes whole sources, since each token attends to all of its source.
  int total = 0, longest = 0;
  for (int b : sentences) {
    total += sources.length[b];
    longest = std::max(longest, sources.length[b]);
  }
  const int most = std::clamp(stacks[0].tokens_per_pass(backend), longest, total);
  const float* vectors = sources.vectors(backend);
  StackRunner encoder(backend, stacks[0], most);
  MemoryWriter writer(backend, stacks[1], most);
  PassTable table(most);
  Pass pass;
  pass.self.max_keys = longest;
  pass.self.is_prefill = true;
  for (auto next = sentences.begin(); next != sentences.end();) {
    pass.micro_batch_starts.clear();
    for (; next != sentences.end() && table.size() + sources.length[*next] <= most; ++next) {
      const auto [ids, length] = sources.of(*next);
      const int first_token = table.size();
      pass.micro_batch_starts.push_back(first_token);
      for (int t = 0; t < length; ++t) {
        table.add({.id = ids[t],
                   .slot = t,
                   .place = sources.places[sources.first_token[*next] + t],
                   .sequence = first_token,
                   .visible = length,
                   .memory_sequence = sources.memory_start(*next),
                   .queue_position = t});
      }
    }
    encoder.embed(table.upload(backend, pass), pass, vectors);
    encoder.run(pass);
    encoder.finish(pass.tokens, encoder.hidden());
    writer.write(encoder.hidden(), pass.tokens, pass.memory.sequence, pass.slot, caches);
  }
}

int most_tokens_of_a_prompt(const Backend& backend, const Stack& decoder, const Sources& sources) {
  if (sources.kind != Sources::Kind::kPrompts) return 0;
  const int pass = decoder.tokens_per_pass(backend);
  int most = 0;
  for (int b = 0; b < sources.sentences(); ++b) {
    most = std::max({most, std::min(sources.length[b], pass), sources.bidirectional[b]});
  }
  return most;
}

Rows fill_from_prompts(Backend& backend, const Stack& decoder, const Sources& sources,
                       const std::vector<int32_t>& cached, int beams,
                       const std::vector<KeyValues>& caches) {
  const bool stops = decoder.split.stages == 1 && !caches.empty();
  const bool takes_last = stops && backend.is_host() && beams == 1;
  const auto end = [&](int b) {
    return std::max(sources.length[b] - !takes_last, sources.bidirectional[b]);
  };
  int total = 0, together = 0;
  for (int b = 0; b < sources.sentences(); ++b) {
    total += end(b) - cached[b];
    together = std::max(together, sources.bidirectional[b]);
  }
  if (total == 0) return {};
  // The passes are of equal size: a short last one would read all the weights for a few tokens.
  const int most =
      std::max(ceil_div(total, ceil_div(total, decoder.tokens_per_pass(backend))), together);
  const float* vectors = sources.vectors(backend);
  StackRunner runner(backend, decoder, most);
  PassTable table(most);
  Pass pass;
  pass.caches = caches;
  pass.self.max_keys = *std::max_element(sources.length.begin(), sources.length.end());
  pass.self.is_prefill = true;
  if (stops) pass.part = Pass::Part::kToLastKeys;
  const Rows last{
      backend.temporary<float>(product({takes_last, sources.sentences(), decoder.width})),
      decoder.width};
  std::vector<std::pair<int, int>>
      ending;  // The sentences that end in this pass, and their tokens.
  const auto run = [&] {
    runner.embed(table.upload(backend, pass), pass, vectors);
    runner.run(pass);
    for (const auto& [b, token] : ending)
      std::copy_n(runner.hidden()[token], decoder.width, last[b]);
    pass.micro_batch_starts.clear();
    ending.clear();
  };
  for (int b = 0; b < sources.sentences(); ++b) {
    for (int t = cached[b]; t < end(b); ++t) {
      // Tokens that see each other go in one pass, and in one micro-batch.
      if (const int whole = sources.starts_block(b, t); whole > 0) {
        if (table.size() + whole > most) run();
        pass.micro_batch_starts.push_back(table.size());
      }
      table.add({.id = sources.of(b).data[t],
                 .slot = t,
                 .place = sources.place(b, t),
                 .sequence = b * beams,
                 .visible = sources.visible(b, t)});
    }
    if (takes_last) ending.emplace_back(b, table.size() - 1);
  }
  run();
  return last;
}

}  // namespace pf
