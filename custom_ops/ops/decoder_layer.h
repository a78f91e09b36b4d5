// fusion_decoder is PaddleNLP's view of a pass, for one pre-norm ReLU layer and one step. It writes
// the description and the request that its 26 weights and three caches imply.
#pragma once

#include <cmath>
#include <iomanip>
#include <locale>

#include "call.h"

namespace {

Tensors decoder(const paddle::Tensor& input, const paddle::Tensor& memory,
                const paddle::Tensor& memory_lengths, const Tensors& all_weights,
                paddle::Tensor& keys, paddle::Tensor& values, paddle::Tensor& memory_cache,
                int step, int heads, int head_size, int memory_width, bool joined) {
  constexpr size_t kWeights = 26, kInnerWeight = 22;
  if (all_weights.size() != kWeights || all_weights[kInnerWeight].shape().empty()) {
    fail(PF_INVALID, "fusion_decoder takes the 26 weights of a decoder layer");
  }
  const Shape shape = input.shape();
  if (shape.size() != 3 || shape[1] != 1) {
    fail(PF_INVALID, "from_tensor must have the shape [batch, 1, d_model]");
  }

  std::ostringstream model;
  model.imbue(std::locale::classic());
  model << std::setprecision(9);
  Tensors weights;
  size_t next = 0;
  const auto take = [&](const std::string& weight, const std::string& bias) {
    model << " " << weight << "=" << weights.size() << " " << bias << "=" << weights.size() + 1;
    weights.insert(weights.end(), {all_weights[next], all_weights[next + 1]});
    next += 2;
  };
  const auto linear = [&](const std::string& name) { take(name, name + ".bias"); };
  const auto sublayer = [&](const char* kind) {
    model << "\n" << kind << " norm_before=layer norm_before.epsilon=1e-5";
    take("norm_before.gain", "norm_before.bias");
  };
  const auto attention = [&](const char* kind, bool qkv) {
    sublayer(kind);
    model << " heads=" << heads << " head_size=" << head_size
          << " scale=" << 1 / std::sqrt(std::max(head_size, 1));
    if (qkv) {
      linear("qkv");
      next += 4;
    } else {
      for (const char* name : {"q", "k", "v"}) linear(name);
    }
    linear("out");
  };
  model << "model version=1\nstack width=" << shape[2] << " memory_width=" << memory_width;
  attention("self_attention", joined);
  attention("cross_attention", false);
  sublayer("feed_forward");
  model << " activation=relu inner=" << all_weights[kInnerWeight].shape().back();
  linear("up");
  linear("down");

  const std::string layouts = keys.shape().size() == 5 ? "keys.layout=bhctx values.layout=bhtd"
                                                       : "keys.layout=tbw values.layout=tbw";
  const std::string request =
      "forward hidden=0 memory=1 memory_lengths=2 step=" + std::to_string(step) +
      "\ncache keys=3 values=4 " + layouts +
      "\ncache keys=5 values=5 keys.layout=btw values.layout=btw values.plane=1";
  return Call(weights, model.str(), request)
      .run(pf_forward, {input, memory, memory_lengths, keys, values, memory_cache});
}

Shapes decoder_shapes(const Shape& input, const Shape&, const Shape&, const Shapes&, const Shape&,
                      const Shape&, const Shape&) {
  return {input};
}

Dtypes decoder_dtypes(Dtype input, Dtype, Dtype, const Dtypes&, Dtype, Dtype, Dtype) {
  return {input};
}

}  // namespace
