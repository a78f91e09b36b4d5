#include "core/runtime/prefill.h"

#include <algorithm>

namespace pf {
namespace {

// The caller's encoder output is used where it lies, so its padding is computed and dropped.
void fill_from_memory(Backend& backend, const Stack& decoder, const Sources& sources,
                      const std::vector<KeyValues>& caches) {
  PassTable table;
  for (int b = 0; b < sources.sentences(); ++b) {
    for (int t = 0; t < sources.width; ++t) table.add({0, t, t, 0, 0, sources.memory_start(b), 0});
  }
  Pass pass;
  table.upload(backend, pass);
  const Rows memory{backend.as_float32("the encoder output", *sources.floats),
                    decoder.memory_width};
  MemoryWriter(backend, decoder, pass.tokens)
      .write(memory, pass.tokens, pass.memory.sequence, pass.slot, caches);
}

}  // namespace

int fill_from_sources(Backend& backend, const std::vector<Stack>& stacks, const Sources& sources,
                      const std::vector<int32_t>& sentences, const std::vector<KeyValues>& caches,
                      int done, Deadline deadline) {
  const int count = static_cast<int>(sentences.size());
  if (done == count) return count;
  if (sources.kind == Sources::Kind::kEncoded) {
    fill_from_memory(backend, stacks.back(), sources, caches);
    return count;
  }
  // A pass takes whole sentences: each token sees them all.
  int total = 0, longest = 0;
  for (int i = done; i < count; ++i) {
    total += sources.length[sentences[i]];
    longest = std::max(longest, sources.length[sentences[i]]);
  }
  const int most = std::clamp(stacks[0].tokens_per_pass(backend), longest, total);
  const float* vectors =
      sources.floats ? backend.as_float32("inputs_embeds", *sources.floats) : nullptr;
  StackRunner encoder(backend, stacks[0], most);
  MemoryWriter writer(backend, stacks[1], most);
  PassTable table(most);
  Pass pass;
  pass.self.max_keys = longest;
  pass.self.is_prefill = true;
  do {
    pass.micro_batch_starts.clear();
    for (; done < count && table.size() + sources.length[sentences[done]] <= most; ++done) {
      const auto [ids, length] = sources.of(sentences[done]);
      const int first_row = table.size(), start = sources.memory_start(sentences[done]);
      pass.micro_batch_starts.push_back(first_row);
      for (int t = 0; t < length; ++t) table.add({ids[t], t, t, first_row, length, start, 0, t});
    }
    encoder.embed(table.upload(backend, pass), pass, vectors);
    encoder.run(pass);
    encoder.finish(pass.tokens, encoder.hidden());
    writer.write(encoder.hidden(), pass.tokens, pass.memory.sequence, pass.slot, caches);
  } while (done < count && !deadline.passed());
  return done;
}

int prompt_units(const Sources& sources, const std::vector<int32_t>& cached) {
  int units = 0;
  for (int b = 0; b < sources.sentences(); ++b) units += sources.length[b] - 1 - cached[b];
  return units;
}

int fill_from_prompts(Backend& backend, const Stack& decoder, const Sources& sources,
                      const std::vector<int32_t>& cached, int beams,
                      const std::vector<KeyValues>& caches, int done, Deadline deadline) {
  const int count = prompt_units(sources, cached), left = count - done;
  if (left == 0) return count;
  // Passes of equal size: a short last one would read all the weights for a few tokens.
  const int most = ceil_div(left, ceil_div(left, decoder.tokens_per_pass(backend)));
  StackRunner runner(backend, decoder, most);
  PassTable table(most);
  Pass pass;
  pass.caches = caches;
  pass.self.max_keys = *std::max_element(sources.length.begin(), sources.length.end());
  pass.self.is_prefill = true;
  int unit = 0;
  for (int b = 0; b < sources.sentences(); ++b) {
    const auto [ids, length] = sources.of(b);
    for (int t = cached[b]; t < length - 1; ++t) {
      if (unit++ < done) continue;
      table.add({ids[t], t, t, b * beams, t + 1, 0, 0});
      if (table.size() < most && unit < count) continue;
      runner.embed(table.upload(backend, pass), pass);
      runner.run(pass);
      if (deadline.passed()) return unit;
    }
  }
  return count;
}

}  // namespace pf
