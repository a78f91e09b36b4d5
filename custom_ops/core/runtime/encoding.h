// Fills the decoder's cross-attention caches: from the encoder, or from the caller's memory.
#pragma once

#include "core/model/stack.h"
#include "core/runtime/sources.h"

namespace pf {

// One pass over whole sources, since each token attends to all of its source. The pass can be run
// a little at a time, so that a long source holds up no other work.
class Encoding {
 public:
  struct Source {
    const Sources* sources;
    const float* floats;  // Those of `sources`, as float32 in back-end memory.
    int row;
    int memory_sequence;  // Where its keys go in the caches.
  };

  Encoding(Backend& backend, const std::vector<Stack>& stacks, const std::vector<Source>& list);

  // Runs sublayers until the deadline, and after the last writes the caches and returns true. After
  // an exception the pass cannot go on.
  bool advance(const std::vector<KeyValues>& caches, Clock::time_point deadline);

 private:
  Backend& backend_;
  const std::vector<Stack>& stacks_;
  PassTable table_;
  Pass pass_;
  std::vector<const float*> vectors_;
  Mirror<const float*> vectors_mirror_;
  std::optional<StackRunner> encoder_;
  std::shared_ptr<float> gathered_;  // Without an encoder: the memories, end to end.
};

// Encodes all the sources into packed caches, in passes that keep the buffers small.
void fill_from_sources(Backend& backend, const std::vector<Stack>& stacks, const Sources& sources,
                       const std::vector<KeyValues>& caches);

}  // namespace pf
