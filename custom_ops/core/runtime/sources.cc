#include "core/runtime/sources.h"

#include <algorithm>

#include "core/cache/views.h"

namespace pf {
namespace {

void check_length(const char* noun, int row, int length) {
  Limit::source().check(length, noun, " row ", row, " has ", length, " tokens");
}

// Replaces the usual places with those that the request gives. Token i lies at `kept[i]` of a grid.
void read_places(const Job& job, const Stack& stack, const std::vector<int32_t>& kept, Sources& s) {
  const int64_t count = int64_t{s.sentences()} * s.width;
  const auto read = [&](const char* name, const Tensor& tensor, int size) {
    const std::vector<int64_t> values = job.backend.download_integers(name, tensor);
    for (size_t first = 0; first < values.size(); first += count) {
      for (int at : kept) {
        require(values[first + at] >= 0 && values[first + at] < size, name, " holds ",
                values[first + at], " at row ", at / s.width, "; it must hold 0 to ", size - 1);
      }
    }
    return values;
  };
  if (const Tensor* tensor = job.request().optional_tensor("source_positions", job.inputs)) {
    const bool sections = tensor->rank == 3 && stack.has_rotary_sections();
    if (sections) require_shape("position_ids", *tensor, {3, s.sentences(), s.width});
    if (!sections) require_shape("position_ids", *tensor, {s.sentences(), s.width});
    const std::vector<int64_t> given =
        read("position_ids", *tensor, stack.embedding->max_positions);
    for (int b = 0; b < s.sentences(); ++b) {
      // Text goes on after its last position, and after the largest one of an image.
      int64_t last = 0;
      for (int i = s.first_token[b]; i < s.first_token[b + 1]; ++i) {
        Place& place = s.places[i];
        place.position = given[kept[i]];
        const int64_t height = given[kept[i] + sections * count];
        const int64_t width = given[kept[i] + sections * 2 * count];
        place.height_offset = height - place.position;
        place.width_offset = width - place.position;
        last = std::max({sections ? last : 0, int64_t{place.position}, height, width});
      }
      s.next_position[b] = last + 1;
    }
  }
  if (const Tensor* tensor = job.request().optional_tensor("source_types", job.inputs)) {
    require(stack.embedding->types, "token_type_ids is given, but the model has no token types");
    require_shape("token_type_ids", *tensor, {s.sentences(), s.width});
    const std::vector<int64_t> given = read("token_type_ids", *tensor, stack.embedding->type_count);
    for (size_t i = 0; i < kept.size(); ++i) s.places[i].type = given[kept[i]];
  }
}

void read_bidirectional(const Job& job, const Stack& decoder, Sources& s) {
  if (decoder.bidirectional_prompts) s.bidirectional = s.length;
  const Tensor* tensor = job.request().optional_tensor("bidirectional_lengths", job.inputs);
  if (!tensor) return;
  require_shape("bidirectional_lengths", *tensor, {s.sentences()});
  const std::vector<int64_t> given =
      job.backend.download_integers("bidirectional_lengths", *tensor);
  for (int b = 0; b < s.sentences(); ++b) {
    require(given[b] >= 0 && given[b] <= s.length[b], "bidirectional_lengths holds ", given[b],
            " for row ", b, "; it must be from 0 to the prompt's ", s.length[b], " tokens");
    s.bidirectional[b] = given[b];
  }
}

// A token is kept if the mask says so or, without a mask, if it is not the pad id.
void pack_tokens(const Job& job, const Stack& stack, int vocabulary, Sources& s) {
  const char* noun = s.kind == Sources::Kind::kPrompts ? "prompt" : "source";
  const Tensor& source = job.request().tensor("source", job.inputs);
  if (source.rank == 3 && is_float(source.dtype)) {
    require_shape("inputs_embeds", source, {kAny, kAny, stack.width});
    s.floats = source;
  } else {
    require_shape("the source", source, {kAny, kAny});
  }
  const int batch = checked_size("the batch", {source.shape[0]});
  s.width = checked_size("the source length", {source.shape[1]});
  const int count = checked_size("batch x source length", {batch, s.width});
  const int first_vector = stack.embedding->vocabulary;
  if (s.floats) checked_size("batch x source length", {int64_t{first_vector} + count});
  std::vector<int64_t> ids, keep;
  if (!s.floats) ids = job.backend.download_integers("the source", source);
  int pad_id = -1;
  if (const Tensor* mask = job.request().optional_tensor("source_mask", job.inputs)) {
    require_shape("attention_mask", *mask, {batch, s.width});
    keep = job.backend.download_integers("attention_mask", *mask);
  } else if (!s.floats) {
    pad_id = job.request().integer("pad_id", 0, kMaxSize, -1);
  }

  std::vector<int32_t> kept_at;
  s.first_token = {0};
  for (int b = 0, at = 0; b < batch; ++b) {
    for (int t = 0; t < s.width; ++t, ++at) {
      const int64_t kept = !keep.empty() ? keep[at] : pad_id < 0 || ids[at] != pad_id;
      require(kept == 0 || kept == 1, "attention_mask holds ", kept, " at row ", b,
              "; it must hold only 0 and 1");
      if (!kept) continue;
      if (!s.floats) require_token(ids[at], vocabulary, noun, b, t);
      s.places.push_back({.position = static_cast<int32_t>(s.tokens.size()) - s.first_token[b]});
      s.tokens.push_back(s.floats ? first_vector + at : static_cast<int32_t>(ids[at]));
      kept_at.push_back(at);
    }
    s.first_token.push_back(static_cast<int32_t>(s.tokens.size()));
    const int length = s.length.emplace_back(s.first_token[b + 1] - s.first_token[b]);
    require(length > 0, noun, " row ", b,
            " is empty or all padding; a row needs at least one token");
    check_length(noun, b, length);
    require(length <= stack.embedding->max_positions, noun, " row ", b, " has ", length,
            " tokens; the model has positions for ", stack.embedding->max_positions);
  }
  s.next_position = s.length;
  read_places(job, stack, kept_at, s);
}

void view_memory(const Job& job, const Stack& decoder, Sources& s) {
  s.floats = job.request().tensor("memory", job.inputs);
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

Sources::Kind kind_of_sources(const std::vector<Stack>& stacks) {
  const Stack& decoder = stacks.back();
  require(decoder.embedding && decoder.head, "the decoder needs an embedding and a head");
  const int vocabulary = decoder.vocabulary();
  require(decoder.embedding->vocabulary >= vocabulary, "the head has ", vocabulary,
          " tokens, but the embedding only ", decoder.embedding->vocabulary);
  if (stacks.size() == 1) {
    return decoder.reads_memory() ? Sources::Kind::kEncoded : Sources::Kind::kPrompts;
  }
  const Stack& encoder = stacks[0];
  require(encoder.embedding && !encoder.head && encoder.width == decoder.memory_width,
          "the encoder needs an embedding, no head, and the decoder's memory width");
  require(!encoder.reads_memory(), "the encoder cannot have cross-attention");
  return Sources::Kind::kToEncode;
}

Sources read_sources(const Job& job, const std::vector<Stack>& stacks) {
  Sources s;
  s.kind = kind_of_sources(stacks);
  const Stack& decoder = stacks.back();
  const int vocabulary = decoder.vocabulary();
  if (s.kind == Sources::Kind::kToEncode) {
    pack_tokens(job, stacks[0], stacks[0].embedding->vocabulary, s);
  } else if (s.kind == Sources::Kind::kEncoded) {
    view_memory(job, decoder, s);
  } else {
    // The penalties look up a prompt's tokens among the logits.
    pack_tokens(job, decoder, vocabulary, s);
  }
  s.bidirectional.assign(s.sentences(), 0);
  if (s.kind == Sources::Kind::kPrompts) {
    read_bidirectional(job, decoder, s);
  } else {
    const std::vector<int32_t> given = job.request().integers("start_id", 0, vocabulary - 1);
    require(!given.empty() || s.sentences() == 0, "the request lacks the field 'start_id'");
    s.start_ids = spread("start_id", given, s.sentences(), 0);
  }
  return s;
}

}  // namespace pf
