// The host's side of a search: laying out its memory, starting it, and reading the result.
#pragma once

#include "core/generation_request.h"

namespace pf {

// Carves one block into arrays. Without a block it only measures.
class Arena {
 public:
  explicit Arena(void* block = nullptr) : block_(static_cast<char*>(block)) {}

  template <class T>
  T* take(Shape shape) {
    constexpr int kLine = 64;
    const int64_t offset = used_;
    used_ += round_up(product({product(shape), sizeof(T)}), kLine);
    return block_ ? reinterpret_cast<T*>(block_ + offset) : nullptr;
  }

  int64_t used() const { return used_; }

 private:
  char* block_;
  int64_t used_ = 0;
};

Search lay_out_search(const GenerationRequest& request, Arena& arena);

// Fills what the first step reads.
void start_search(Backend& backend, const GenerationRequest& request, const Search& search);

// Writes outputs 0 to 2 of pf_generate: each sentence's `returned` best hypotheses so far.
void write_hypotheses(Backend& backend, const Search& search, int returned);

}  // namespace pf
