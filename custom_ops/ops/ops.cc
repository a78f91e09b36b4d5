// The Paddle custom ops: each hands its tensors to one function of the core's C interface.
// Exported graphs hold these names and signatures, so they never change; new inputs and options
// arrive through the lists and the two texts.
#include <algorithm>
#include <stdexcept>
#include <string>
#include <typeinfo>
#include <vector>

#include "call.h"
#include "decoder_layer.h"
#include "loading.h"
#include "session.h"
#include "signals.h"

namespace {

// For shape inference, where -1 is a size that is not known.
int64_t axis(const Shape& shape, size_t index) { return index < shape.size() ? shape[index] : -1; }

// A field of the text's last record of this kind, or -1 if there is no such record or field.
int64_t number_in(const std::string& text, const std::string& kind, const std::string& key) {
  int64_t number = -1;
  for (const Record& record : read_records(text)) {
    if (record.kind == kind) number = record.number(key);
  }
  return number;
}

// ---- fusion_decoding: a whole generation

Tensors decoding(const Tensors& weights, const Tensors& inputs, const std::string& model,
                 const std::string& request) {
  return Call(weights, model, request).run(pf_generate, inputs);
}

Shapes decoding_shapes(const Shapes&, const Shapes& inputs, const std::string&,
                       const std::string& request) {
  const int64_t batch = axis(first(inputs), 0),
                returned = number_in(request, "generate", "returned");
  return {{batch, returned, -1}, {batch, returned}, {batch, returned}, {batch}, {-1},
          {batch, returned, -1}};
}

Dtypes decoding_dtypes(const Dtypes&, const Dtypes&) {
  return {Dtype::INT32, Dtype::INT32, Dtype::FLOAT32, Dtype::INT32, Dtype::UINT8, Dtype::FLOAT32};
}

// ---- fusion_score: the log-probabilities of given targets

Tensors score(const Tensors& weights, const Tensors& inputs, const std::string& model,
              const std::string& request) {
  return Call(weights, model, request).run(pf_score, inputs);
}

Shapes score_shapes(const Shapes&, const Shapes& inputs, const std::string&, const std::string&) {
  const int64_t batch = axis(first(inputs), 0);
  return {{batch, -1, -1}, {-1, batch, -1, -1, -1, -1}};
}

Dtypes score_dtypes(const Dtypes&, const Dtypes&) { return {Dtype::FLOAT32, Dtype::FLOAT32}; }

// ---- fusion_forward: one pass of a stack
//
// In eager mode it writes the caches among its inputs in place. A graph's passes assume that no op
// does, and neither Paddle handles a list that is declared in-place. So there the last `copied`
// inputs are left alone, and come back written, end to end, as the second output.

// A view of some of a tensor's elements, as a plain vector.
paddle::Tensor elements(const paddle::Tensor& tensor, int64_t start, int64_t count) {
  char* data = static_cast<char*>(const_cast<void*>(tensor.data()));
  return paddle::from_blob(data + start * phi::SizeOf(tensor.dtype()), {count}, tensor.dtype(),
                           phi::DataLayout::NCHW, tensor.place());
}

Tensors forward(const Tensors& weights, const Tensors& inputs, const std::string& model,
                const std::string& request, int copied) {
  if (copied < 0 || static_cast<size_t>(copied) >= inputs.size()) {
    fail(PF_INVALID, "copied is ", copied, ", but there are ", inputs.size(), " inputs");
  }
  Call call(weights, model, request);
  if (copied == 0) {
    return {call.run(pf_forward, inputs)[0], call.device.new_tensor({1}, inputs.back().dtype())};
  }
  std::for_each(inputs.begin(), inputs.end() - copied, [&](const auto& input) { call.add(input); });
  const Tensors originals(inputs.end() - copied, inputs.end());
  int64_t size = 0, start = 0;
  for (const paddle::Tensor& cache : originals) {
    if (cache.dtype() != inputs.back().dtype()) fail(PF_INVALID, "the caches' dtypes differ");
    size += cache.numel();
  }
  const paddle::Tensor caches =
      call.device.new_tensor({std::max<int64_t>(size, 1)}, inputs.back().dtype());
  for (const paddle::Tensor& cache : originals) {
    if (cache.numel() == 0) {
      call.add(cache);
      continue;
    }
    paddle::Tensor own = elements(caches, start, cache.numel());
    call.device.copy(cache, own);
    call.add(own);
    start += cache.numel();
  }
  return {call.run(pf_forward)[0], caches};
}

Shapes forward_shapes(const Shapes&, const Shapes& inputs, const std::string& model,
                      const std::string&, int) {
  const int64_t vocabulary = number_in(model, "head", "vocabulary");
  const int64_t width = vocabulary > 0 ? vocabulary : number_in(model, "stack", "width");
  return {{axis(first(inputs), 0), axis(inputs[0], 1), width}, {-1}};
}

Dtypes forward_dtypes(const Dtypes&, const Dtypes& inputs) {
  const bool ids = first(inputs) == Dtype::INT32 || inputs[0] == Dtype::INT64;
  return {ids ? Dtype::FLOAT32 : inputs[0], inputs.back()};
}

// ---- fusion_cache: one of those caches again, with the shape that it went in with
//
// A graph of slices and reshapes would fix sizes that change in a loop, and Paddle 3's oneDNN
// passes miscompute products of sizes.

template <class T>
const T& entry(const std::vector<T>& list, int index) {
  if (index < 0 || static_cast<size_t>(index) >= list.size()) {
    fail(PF_INVALID, "index is ", index, ", but there are ", list.size(), " caches");
  }
  return list[index];
}

Tensors cache(const paddle::Tensor& written, const Tensors& originals, int index) {
  const paddle::Tensor& like = entry(originals, index);
  const Device device(written.place());
  if (like.numel() == 0) return {device.new_tensor(like.shape(), written.dtype())};
  int64_t start = 0;
  for (int i = 0; i < index; ++i) start += originals[i].numel();
  if (written.shape().size() != 1 || start + like.numel() > written.numel()) {
    fail(PF_INVALID, "the written caches do not match the original ones");
  }
  const paddle::Tensor own = device.new_tensor({like.numel()}, written.dtype());
  device.copy(elements(written, start, like.numel()), own);
  dense(own).Resize(like.dims());
  return {own};
}

Shapes cache_shapes(const Shape&, const Shapes& originals, int index) {
  return {entry(originals, index)};
}

Dtypes cache_dtypes(Dtype written, const Dtypes&) { return {written}; }

// ---- fusion_fingerprint: notices that weights change. It is eager only, so no graph holds it.

// The second output counts what holds each weight's memory: tensors, and the array that it was made
// from, which shows in a kind of allocation that is not Paddle's own.
Tensors fingerprint(const Tensors& weights, const std::string& request) {
  const paddle::Tensor taken = Call(weights, "", request).run(pf_fingerprint)[0];
  const phi::Allocation& own = *Memory::of(taken);
  paddle::Tensor holders = paddle::empty({taken.shape()[0]}, Dtype::INT64, paddle::CPUPlace());
  std::transform(weights.begin(), weights.end(), holders.data<int64_t>(), [&](const auto& weight) {
    const phi::Allocation* memory = Memory::of(weight).get();
    return Memory::of(weight).use_count() + (memory && typeid(*memory) != typeid(own));
  });
  return {taken, holders};
}

Shapes fingerprint_shapes(const Shapes& weights, const std::string&) {
  const int64_t count = weights.size();
  return {{count, -1}, {count}};
}

Dtypes fingerprint_dtypes(const Dtypes&) { return {Dtype::INT32, Dtype::INT64}; }

// ---- fusion_link: zeros that Paddle's autograd takes to depend on the sources
//
// A hook replaces the zeros' gradient with those of the sources, end to end, and the backward op
// hands each its own. No graph stores this op.

Tensors link_forward(const Tensors& sources, int64_t size) {
  const Device device(first(sources).place());
  return {paddle::experimental::full({size}, 0, Dtype::FLOAT32, device.place)};
}

Tensors link_backward(const Tensors& sources, const paddle::Tensor& joined) {
  const Device device(joined.place());
  Tensors gradients;
  for (size_t i = 0; i < sources.size(); ++i) {
    const paddle::Tensor own = cache(joined, sources, static_cast<int>(i))[0];
    gradients.push_back(paddle::experimental::cast(own, sources[i].dtype()));
  }
  return gradients;
}

Shapes link_shapes(const Shapes&, int64_t size) { return {{size}}; }

Dtypes link_dtypes(const Dtypes&) { return {Dtype::FLOAT32}; }

// ---- Registration

// Paddle aborts when a name is registered twice, as it would be in a process that opens two
// exported folders. So a later copy of this library takes spare names, and the first serves all.
std::string unclaimed(std::string name) {
  while (paddle::OpMetaInfoMap::Instance().GetMap().count(name)) name += "_again";
  return name;
}

paddle::OpMetaInfoBuilder define(const char* name) {
  return paddle::OpMetaInfoBuilder(unclaimed(name), 0);
}

void define_ops() {
  define("fusion_decoding")
      .Inputs({paddle::Vec("Weights"), paddle::Vec("Inputs")})
      .Outputs({"Ids", "Lengths", "Scores", "Running", "State", "LogProbabilities"})
      .Attrs({"model: std::string", "request: std::string"})
      .SetKernelFn(PD_KERNEL(decoding))
      .SetInferShapeFn(PD_INFER_SHAPE(decoding_shapes))
      .SetInferDtypeFn(PD_INFER_DTYPE(decoding_dtypes));

  define("fusion_session")
      .Inputs({paddle::Vec("Weights")})
      .Outputs({"Handles"})
      .Attrs({"model: std::string", "request: std::string", "own_weights: int"})
      .SetKernelFn(PD_KERNEL(open_session))
      .SetInferShapeFn(PD_INFER_SHAPE(session_shapes))
      .SetInferDtypeFn(PD_INFER_DTYPE(session_dtypes));

  define("fusion_score")
      .Inputs({paddle::Vec("Weights"), paddle::Vec("Inputs")})
      .Outputs({"LogProbabilities", "Attentions"})
      .Attrs({"model: std::string", "request: std::string"})
      .SetKernelFn(PD_KERNEL(score))
      .SetInferShapeFn(PD_INFER_SHAPE(score_shapes))
      .SetInferDtypeFn(PD_INFER_DTYPE(score_dtypes));

  define("fusion_forward")
      .Inputs({paddle::Vec("Weights"), paddle::Vec("Inputs")})
      .Outputs({"Out", "Caches"})
      .Attrs({"model: std::string", "request: std::string", "copied: int"})
      .SetKernelFn(PD_KERNEL(forward))
      .SetInferShapeFn(PD_INFER_SHAPE(forward_shapes))
      .SetInferDtypeFn(PD_INFER_DTYPE(forward_dtypes));

  define("fusion_cache")
      .Inputs({"Written", paddle::Vec("Originals")})
      .Outputs({"Out"})
      .Attrs({"index: int"})
      .SetKernelFn(PD_KERNEL(cache))
      .SetInferShapeFn(PD_INFER_SHAPE(cache_shapes))
      .SetInferDtypeFn(PD_INFER_DTYPE(cache_dtypes));

  define("fusion_decoder")
      .Inputs({"Input", "Memory", "MemSeqLen", paddle::Vec("Weights"), "OldSelfCacheKey",
               "OldSelfCacheValue", "OldMemCache"})
      .Outputs({"DecoderOutput", "NewSelfCacheKey", "NewSelfCacheValue", "NewMemCache"})
      .Attrs({"step: int", "n_head: int", "size_per_head: int", "memory_hidden_dim: int",
              "is_fuse_qkv: bool"})
      .SetInplaceMap({{"OldSelfCacheKey", "NewSelfCacheKey"},
                      {"OldSelfCacheValue", "NewSelfCacheValue"},
                      {"OldMemCache", "NewMemCache"}})
      .SetKernelFn(PD_KERNEL(decoder))
      .SetInferShapeFn(PD_INFER_SHAPE(decoder_shapes))
      .SetInferDtypeFn(PD_INFER_DTYPE(decoder_dtypes));

  define("fusion_fingerprint")
      .Inputs({paddle::Vec("Weights")})
      .Outputs({"Out", "Holders"})
      .Attrs({"request: std::string"})
      .SetKernelFn(PD_KERNEL(fingerprint))
      .SetInferShapeFn(PD_INFER_SHAPE(fingerprint_shapes))
      .SetInferDtypeFn(PD_INFER_DTYPE(fingerprint_dtypes));

  const std::string link = unclaimed("fusion_link");
  paddle::OpMetaInfoBuilder(std::string(link), 0)
      .Inputs({paddle::Vec("Sources")})
      .Outputs({"Out"})
      .Attrs({"size: int64_t"})
      .SetKernelFn(PD_KERNEL(link_forward))
      .SetInferShapeFn(PD_INFER_SHAPE(link_shapes))
      .SetInferDtypeFn(PD_INFER_DTYPE(link_dtypes));
  paddle::OpMetaInfoBuilder(std::string(link), 1)
      .Inputs({paddle::Vec("Sources"), paddle::Grad("Out")})
      .Outputs({paddle::Grad(paddle::Vec("Sources"))})
      .SetKernelFn(PD_KERNEL(link_backward));
}

const bool kDefined = built_for_this_paddle() && (define_ops(), true);

}  // namespace

// Paddle asks a library for this once it has opened it, which is the first moment at which an
// exception reaches the caller.
extern "C" PF_API paddle::OpMetaInfoMap& PD_GetOpMetaInfoMap() {
  if (!kDefined) {
    throw std::runtime_error(
        "this paddle_fast op library was built for another Paddle; call paddle_fast.load_ops() "
        "instead, or make one under this Paddle with `paddle-fast build --output FOLDER`");
  }
  check_own_folder();
  return paddle::OpMetaInfoMap::Instance();
}
