// The host's side of a search: laying out its memory, starting it, and reading the result.
#pragma once

#include "core/base/arena.h"
#include "core/runtime/generation_request.h"

namespace pf {

// Places the search's state in the arena. The options are no part of it: upload_options sets them.
Search lay_out_search(const GenerationRequest& request, Arena& arena);

// Also allocates the arrays for forced words, whose number may change from slice to slice.
void upload_options(Backend& backend, const GenerationRequest& request, Search& search);

// The outputs of a request with check_only, but for PF_STATE. PF_LENGTHS is each sentence's length
// limit, int32 [B].
void write_limits(Backend& backend, const GenerationRequest& request);

// A host copy of what a search carries from step to step. It moves in one transfer.
class HostSearch {
 public:
  // The copy starts as a search that has not begun.
  HostSearch(Backend& backend, const GenerationRequest& request, const Search& search);

  void download();
  void upload() const;

  Progress& progress() const { return *host_.progress; }

  // Makes sentence b ready for its first step.
  void start(int b);

  // Writes each sentence's best hypotheses so far: all outputs of pf_generate but the state.
  void write_outputs() const;

 private:
  Backend& backend_;
  const GenerationRequest& request_;
  void* device_;
  std::vector<char> image_;
  Search host_;
};

}  // namespace pf
