"""PaddleNLP's InferTransformerDecoding: the whole search, after the caller's own encoder."""

from __future__ import annotations

import paddle
from paddle import nn

from .. import _checks
from .._tensors import require_tensor
from ..models import _description, _transformer
from ..models._description import Record
from ..ops._calls import Tensor
from ..ops._tracing import untranslated
from ._fused import FusedLayer
from ._inspect import describe_stack, require_plain
from ._search import by_strategy
from ._weights import LayerWeights


class InferTransformerDecoding(FusedLayer):
    """It shares the parameters of the four layers, never changes them, and adds no state keys."""

    def __init__(
        self,
        decoder: nn.TransformerDecoder,
        word_embedding: nn.Embedding,
        positional_embedding: nn.Embedding,
        linear: nn.Linear,
        num_decoder_layers: int,
        n_head: int,
        d_model: int,
        bos_id: int = 0,
        eos_id: int = 1,
        decoding_strategy: str = "beam_search",
        beam_size: int = 4,
        topk: int = 1,
        topp: float = 0.0,
        max_out_len: int = 256,
        diversity_rate: float = 0.0,
        decoding_lib: str | None = None,
        use_fp16_decoding: bool = False,
        rel_len: bool = False,
        alpha: float = 0.6,
    ) -> None:
        super().__init__()
        if not paddle.in_dynamic_mode():
            raise RuntimeError(
                "InferTransformerDecoding packs its layers' values, which they lack under "
                "paddle.enable_static; use paddle.jit.to_static, or FasterTransformer.export_params"
            )
        parts = nn.Layer()
        parts.decoder, parts.linear = decoder, linear
        parts.word_embedding, parts.positional_embedding = word_embedding, positional_embedding
        # In a tuple, so that Paddle does not take it for a sublayer.
        self._parts = (parts,)
        (_, stack), (_, attention), *_, (_, head) = self._records()
        for name, given, actual in [
            ("num_decoder_layers", num_decoder_layers, len(decoder.layers)),
            ("n_head", n_head, attention["heads"]),
            ("d_model", d_model, stack["width"]),
        ]:
            if given != actual:
                raise ValueError(f"{name} is {given}; the decoder's is {actual}")
        self._search = by_strategy(
            decoding_strategy,
            _checks.integer("bos_id", bos_id, 0, head["vocabulary"] - 1),
            _checks.integer("eos_id", eos_id, 0, head["vocabulary"] - 1),
            beam_size,
            topk,
            topp,
            max_out_len,
            diversity_rate,
            rel_len,
            alpha,
        )
        self._start(LayerWeights("float16" if use_fp16_decoding else "auto"), decoding_lib)

    def _root(self) -> nn.Layer:
        return self._parts[0]

    def _records(self) -> list[Record]:
        parts = self._root()
        decoder = describe_stack(parts.decoder, nn.TransformerDecoder, "decoder.")
        words, positions, linear = parts.word_embedding, parts.positional_embedding, parts.linear
        require_plain("word_embedding", words, nn.Embedding)
        require_plain("positional_embedding", positions, nn.Embedding)
        require_plain("linear", linear, nn.Linear)
        width, size = decoder[0][1]["width"], words.weight.shape[0]
        table = _description.matrix("word_embedding.weight", width, size, transposed=True)
        pad_id = None if words._padding_idx is None else words._padding_idx % size
        length = positions.weight.shape[0]
        return [
            *decoder,
            _transformer.embedding(table, "positional_embedding.weight", length, pad_id),
            _transformer.own_head(width, linear.weight.shape[1], linear.bias is not None),
        ]

    @untranslated
    def forward(
        self, enc_output: Tensor, memory_seq_lens: Tensor, trg_word: Tensor | None = None
    ) -> Tensor:
        """From the encoder's output [B, S, D] and its lengths [B] to ids, as FasterTransformer."""
        inputs = {
            "memory": require_tensor("enc_output", enc_output),
            "memory_lengths": require_tensor("memory_seq_lens", memory_seq_lens),
        }
        return self._search.fused_layout(self._search.run(*self._model(), inputs, trg_word).ids)
