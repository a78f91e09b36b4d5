#include "core/runtime/sources.h"

#include <algorithm>

#include "core/cache/views.h"

namespace pf {
namespace {

void check_length(const char* noun, int row, int length) {
  Limit::source().check(length, noun, " row ", row, " has ", length, " tokens");
}

// A token is kept if the mask says so or, without a mask, if it is not the pad id.
void pack_tokens(const Job& job, const Stack& stack, int vocabulary, Sources& s) {
  const char* noun = s.kind == Sources::Kind::kPrompts ? "prompt" : "source";
  const Tensor& source = job.request().tensor("source", job.inputs);
  if (source.rank == 3 && s.kind == Sources::Kind::kToEncode && is_float(source.dtype)) {
    require_shape("inputs_embeds", source, {kAny, kAny, stack.width});
    s.floats = &source;
  } else {
    require_shape("the source", source, {kAny, kAny});
  }
  const int batch = checked_size("the batch", {source.shape[0]});
  s.width = checked_size("the source length", {source.shape[1]});
  const int count = checked_size("batch x source length", {batch, s.width});
  std::vector<int64_t> ids, keep;
  if (!s.floats) ids = job.backend.download_integers("the source", source);
  int pad_id = -1;
  if (const Tensor* mask = job.request().optional_tensor("source_mask", job.inputs)) {
    require_shape("attention_mask", *mask, {batch, s.width});
    keep = job.backend.download_integers("attention_mask", *mask);
  } else if (!s.floats) {
    pad_id = job.request().integer("pad_id", 0, kMaxSize, -1);
  }

  s.tokens.reserve(count);
  s.first_token = {0};
  for (int b = 0, at = 0; b < batch; ++b) {
    for (int t = 0; t < s.width; ++t, ++at) {
      const int64_t kept = !keep.empty() ? keep[at] : pad_id < 0 || ids[at] != pad_id;
      require(kept == 0 || kept == 1, "attention_mask holds ", kept, " at row ", b,
              "; it must hold only 0 and 1");
      if (!kept) continue;
      if (!s.floats) require_token(ids[at], vocabulary, noun, b, t);
      s.tokens.push_back(s.floats ? at : static_cast<int32_t>(ids[at]));
    }
    s.first_token.push_back(static_cast<int32_t>(s.tokens.size()));
    const int length = s.length.emplace_back(s.first_token[b + 1] - s.first_token[b]);
    require(length > 0, noun, " row ", b,
            " is empty or all padding; a row needs at least one token");
    check_length(noun, b, length);
    require(length <= stack.embedding->max_positions, noun, " row ", b, " has ", length,
            " tokens; the model has positions for ", stack.embedding->max_positions);
  }
}

void view_memory(const Job& job, const Stack& decoder, Sources& s) {
  s.floats = &job.request().tensor("memory", job.inputs);
  require_float("the encoder output", *s.floats);
  require_shape("the encoder output", *s.floats, {kAny, kAny, decoder.memory_width});
  const int batch = checked_size("the batch", {s.floats->shape[0]});
  s.width = checked_size("the source length", {s.floats->shape[1]});
  checked_size("batch x source length", {batch, s.width});
  const Tensor* lengths = job.request().optional_tensor("memory_lengths", job.inputs);
  s.length = read_lengths(job.backend, "memory length", lengths, batch, s.width);
  for (int b = 0; b < batch; ++b) check_length("memory", b, s.length[b]);
  for (int b = 0; b <= batch; ++b) s.first_token.push_back(b * s.width);
}

}  // namespace

Sources read_sources(const Job& job, const std::vector<Stack>& stacks) {
  const Stack& decoder = stacks.back();
  require(decoder.embedding && decoder.head, "the decoder needs an embedding and a head");
  const int vocabulary = decoder.vocabulary();
  require(decoder.embedding->vocabulary >= vocabulary, "the head has ", vocabulary,
          " tokens, but the embedding only ", decoder.embedding->vocabulary);

  Sources s;
  if (stacks.size() == 2) {
    const Stack& encoder = stacks[0];
    require(encoder.embedding && !encoder.head && encoder.width == decoder.memory_width,
            "the encoder needs an embedding, no head, and the decoder's memory width");
    require(!encoder.reads_memory(), "the encoder cannot have cross-attention");
    s.kind = Sources::Kind::kToEncode;
    pack_tokens(job, encoder, encoder.embedding->vocabulary, s);
  } else if (decoder.reads_memory()) {
    s.kind = Sources::Kind::kEncoded;
    view_memory(job, decoder, s);
  } else {
    s.kind = Sources::Kind::kPrompts;
    // The penalties look up a prompt's tokens among the logits.
    pack_tokens(job, decoder, vocabulary, s);
    return s;
  }
  s.start_id = job.request().integer("start_id", 0, vocabulary - 1);
  return s;
}

}  // namespace pf
