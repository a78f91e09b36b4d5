#include "core/runtime/decoder_copy.h"

#include <sys/mman.h>
#include <unistd.h>

#include "core/base/arena.h"
#include "core/runtime/draft.h"

namespace pf {
namespace {

bool can_copy(const Matrix& matrix) { return matrix.packed && !matrix.is_quantised(); }

// Places the copy's matrices in the arena, in the order in which a step reads them, and calls
// on_matrix(original, copy) for each.
template <class OnMatrix>
DecoderCopy lay_out(Stack stack, Arena& arena, OnMatrix on_matrix) {
  const auto replace = [&](Projection& projection) {
    const Matrix original = projection.weight;
    if (!can_copy(original)) return;
    Matrix& copy = projection.weight;
    copy.dtype = PF_UINT8;
    copy.bits = 4;
    copy.rounds_inputs = true;
    copy.data = arena.take<char>({ceil_div(copy.out, kPanel), copy.groups(), copy.block_bytes()});
    on_matrix(original, copy);
  };
  for (Sublayer& sublayer : stack.sublayers) {
    if (auto* a = std::get_if<Attention>(&sublayer.body)) {
      // The memory's keys and values are in the decoder's caches.
      for (size_t i = 0; i < (a->cross ? 1 : a->inputs.size()); ++i) replace(a->inputs[i]);
      replace(a->out);
    } else if (auto* f = std::get_if<FeedForward>(&sublayer.body)) {
      replace(f->up);
      if (f->gate) replace(*f->gate);
      replace(f->down);
    }
  }
  const Matrix head = stack.head->projection.weight;
  if (stack.head->transform || !can_copy(head)) {
    replace(stack.head->projection);
    return {.stack = std::move(stack), .sketch = {}};
  }
  Sketch sketch{.weight = head, .rows = nullptr, .spread = arena.take<float>({head.in})};
  sketch.rows = arena.take<Sketch::Row>({sketch.strips(), head.in});
  return {.stack = std::move(stack), .sketch = sketch};
}

void ignore(const Matrix&, const Matrix&) {}

int64_t size_of_copy(const Stack& decoder) {
  Arena measure;
  lay_out(decoder, measure, ignore);
  return std::max<int64_t>(measure.used(), 1);
}

}  // namespace

void write_decoder_copy(Backend& backend, const Stack& decoder, int output) {
  const int64_t bytes = max_drafts(backend, 1, decoder) > 0 ? size_of_copy(decoder) : 1;
  void* block = backend.allocate(output, tensor_like(PF_UINT8, {bytes}));
  if (bytes == 1) return;
  // Like all weights, these want huge pages: a step would miss the TLB on every small one.
  const auto start = reinterpret_cast<intptr_t>(block), skew = start % sysconf(_SC_PAGESIZE);
  madvise(reinterpret_cast<void*>(start - skew), bytes + skew, MADV_HUGEPAGE);
  Arena arena(block);
  const DecoderCopy made = lay_out(decoder, arena, [&](const Matrix& original, const Matrix& copy) {
    backend.quantise({.from = original, .to = copy});
  });
  if (made.sketch) backend.sketch(*made.sketch);
}

DecoderCopy view_decoder_copy(const Stack& decoder, const Tensor& block) {
  const Tensor like = tensor_like(PF_UINT8, {size_of_copy(decoder)});
  require(block.dtype == PF_UINT8 && has_shape(block, {like.shape[0]}), "decoder_copy is ", block,
          "; this model's is ", like);
  Arena arena(block.data);
  return lay_out(decoder, arena, ignore);
}

}  // namespace pf
