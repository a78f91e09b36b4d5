#include "core/runtime/decoder_copy.h"

#include <sys/mman.h>
#include <unistd.h>

#include "core/base/arena.h"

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

}  // namespace

std::optional<DecoderCopy> copy_decoder(Backend& backend, const Stack& decoder) {
  Arena measure;
  lay_out(decoder, measure, [](const Matrix&, const Matrix&) {});
  const int64_t bytes = measure.used();
  if (bytes == 0) return {};
  const Buffer block = backend.buffer<char>(bytes);
  // Like all weights, these want huge pages: a step would miss the TLB on every small one.
  const auto start = reinterpret_cast<intptr_t>(block.get()), skew = start % sysconf(_SC_PAGESIZE);
  madvise(reinterpret_cast<void*>(start - skew), bytes + skew, MADV_HUGEPAGE);
  Arena arena(block.get());
  DecoderCopy made = lay_out(decoder, arena, [&](const Matrix& original, const Matrix& copy) {
    backend.quantise({.from = original, .to = copy});
  });
  if (made.sketch) backend.sketch(*made.sketch);
  made.memory = block;
  made.bytes = bytes;
  return made;
}

}  // namespace pf
