#include "core/runtime/encoding.h"

#include <algorithm>

namespace pf {

Encoding::Encoding(Backend& backend, const std::vector<Stack>& stacks,
                   const std::vector<Source>& list)
    : backend_(backend), stacks_(stacks) {
  const bool encodes = stacks.size() == 2;
  for (const auto& [sources, floats, b, memory_sequence] : list) {
    const int length = sources->length[b], first_token = table_.size();
    pass_.micro_batch_starts.push_back(first_token);
    pass_.self.max_keys = std::max(pass_.self.max_keys, length);
    if (floats) {
      vectors_.resize(first_token + 1);
      vectors_[first_token] = floats;
    }
    for (int t = 0, at = sources->first_token[b]; t < length; ++t, ++at) {
      table_.add({.id = encodes ? sources->tokens[at] : 0,
                  .index = t,
                  .place = encodes ? sources->places[at] : Place{},
                  .sequence = first_token,
                  .visible = length,
                  .memory_sequence = memory_sequence,
                  .queue_position = t});
    }
  }
  const int32_t* ids = table_.upload(backend, pass_);
  pass_.self.is_prefill = true;
  if (encodes) {
    pass_.sequence_vectors = vectors_mirror_.of(backend, vectors_);
    encoder_.emplace(backend, stacks[0], pass_.tokens).embed(ids, pass_);
    return;
  }
  const int width = stacks[0].memory_width;
  gathered_ = backend.buffer<float>(product({pass_.tokens, width}));
  for (size_t i = 0; i < list.size(); ++i) {
    const Sources& sources = *list[i].sources;
    const Rows all{const_cast<float*>(list[i].floats), width};
    backend.normalize({.x = all.from_row(sources.first_token[list[i].row]),
                       .y = Rows{gathered_.get(), width}.from_row(pass_.micro_batch_starts[i]),
                       .rows = sources.length[list[i].row],
                       .width = width});
  }
}

bool Encoding::advance(const std::vector<KeyValues>& caches, Clock::time_point deadline) {
  Rows memory{gathered_.get(), stacks_.back().memory_width};
  if (encoder_) {
    // Ranks have no common clock, and a pipeline's stages need whole passes.
    const bool whole = stacks_[0].split.world() > 1;
    do {
      pass_.end_sublayer = whole ? SIZE_MAX : pass_.first_sublayer + 1;
      encoder_->run(pass_);
      pass_.first_sublayer = pass_.end_sublayer;
    } while (pass_.first_sublayer < stacks_[0].sublayers.size() && Clock::now() < deadline);
    if (pass_.first_sublayer < stacks_[0].sublayers.size()) return false;
    encoder_->finish(pass_.tokens, memory = encoder_->hidden());
  }
  MemoryWriter(backend_, stacks_.back(), pass_.tokens)
      .write(memory, pass_.tokens, pass_.memory.sequence, pass_.index, caches);
  return true;
}

void fill_from_sources(Backend& backend, const std::vector<Stack>& stacks, const Sources& sources,
                       const std::vector<KeyValues>& caches) {
  const float* floats = sources.as_float32(backend);
  const int most = stacks[0].tokens_per_pass(backend);
  for (int b = 0; b < sources.sentences();) {
    std::vector<Encoding::Source> list;
    for (int tokens = 0; b < sources.sentences(); ++b) {
      if ((tokens += sources.length[b]) > most && !list.empty()) break;
      list.push_back({&sources, floats, b, sources.memory_start(b)});
    }
    Encoding(backend, stacks, list).advance(caches, Clock::time_point::max());
  }
}

}  // namespace pf
