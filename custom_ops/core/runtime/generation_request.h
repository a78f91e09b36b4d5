// Reads and checks everything that a generation is given, before any work is done.
#pragma once

#include "core/runtime/sources.h"
#include "core/search/search.h"

namespace pf {

struct GenerationRequest {
  Sources sources;
  SearchOptions options;
  std::vector<SentenceOptions> sentences;
  std::vector<int32_t> words;  // Every Words in the options is a stretch of this list.
  std::vector<uint64_t> seeds;
  TokenTexts token_texts;
};

GenerationRequest read_generation_request(const Job& job, const std::vector<Stack>& stacks);

}  // namespace pf
