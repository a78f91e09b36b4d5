"""PaddleNLP's InferTransformerDecoding: the whole search, after the caller's own encoder."""

from __future__ import annotations

from paddle import Tensor, nn

from ...base import _checks
from ...base._names import names_keywords
from ...base._tensors import require_tensor
from ...engine._description import Record
from ...engine._requests import Sources
from ...weights._layer_weights import LayerWeights
from .._describe import describe_stack
from .._fused_layer import FusedLayer, fused_call
from ._embeddings import TiedProjection, describe_embedding, describe_head, word_table
from ._search import Search
from ._settings import FUSED_SETTINGS, HasSettings


class InferTransformerDecoding(HasSettings, FusedLayer):
    """A search in one op. It shares the four given layers' parameters, and adds no state keys."""

    _SETTINGS = FUSED_SETTINGS
    _ATTRIBUTE_PREFIX = "_"

    @names_keywords
    def __init__(
        self,
        decoder: nn.TransformerDecoder,
        word_embedding: nn.Embedding,
        positional_embedding: nn.Embedding,
        linear: nn.Linear | TiedProjection,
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
        self._set_parts(decoder, word_embedding, positional_embedding, linear)
        (_, stack), (_, attention), *_, (_, head) = self._records()
        for name, given, actual in [
            ("num_decoder_layers", num_decoder_layers, len(decoder.layers)),
            ("n_head", n_head, attention["heads"]),
            ("d_model", d_model, stack["width"]),
        ]:
            if given != actual:
                raise ValueError(f"{name} is {given}; the decoder's is {actual}")
        self._set_read_only(
            num_decoder_layers=num_decoder_layers,
            n_head=n_head,
            d_model=d_model,
            bos_id=_checks.integer("bos_id", bos_id, 0, head["vocabulary"] - 1),
            eos_id=_checks.integer("eos_id", eos_id, 0, head["vocabulary"] - 1),
            decoding_lib=decoding_lib,
            use_fp16_decoding=use_fp16_decoding,
        )
        beams = beam_size, max_out_len, rel_len, alpha, diversity_rate
        self._search = Search(bos_id, eos_id, bos_id, decoding_strategy, *beams, topk, topp)
        self._bind_weights(LayerWeights("float16" if use_fp16_decoding else "auto"), decoding_lib)

    def _set_parts(self, *given: nn.Layer | TiedProjection) -> None:
        """Takes the decoder, the two embeddings and the projection, in the constructor's order."""
        if given != vars(self).get("_given"):
            parts = nn.Layer()
            parts.decoder, parts.word_embedding, parts.positional_embedding, parts.linear = given
            if isinstance(parts.linear, TiedProjection):
                parts.projection = parts.linear.embedding
            # The tuples keep Paddle from registering these as sublayers.
            self._given, self._parts = given, (parts,)

    def _root(self) -> nn.Layer:
        return self._parts[0]

    def _records(self) -> list[Record]:
        parts = self._root()
        decoder = describe_stack(parts.decoder, nn.TransformerDecoder, "decoder.")
        width, words = decoder[0][1]["width"], parts.word_embedding
        table = tied = word_table("word_embedding", words, width)
        if getattr(parts, "projection", words) is not words:
            tied = word_table("projection", parts.projection, width)
        return [
            *decoder,
            describe_embedding(table, words, "positional_embedding", parts.positional_embedding),
            describe_head(parts.linear, tied),
        ]

    @fused_call
    def forward(
        self, enc_output: Tensor, memory_seq_lens: Tensor, trg_word: Tensor | None = None
    ) -> Tensor:
        """Maps the encoder's output [B, S, D] and its lengths [B] to FasterTransformer's ids."""
        if not self._weights.has_values:
            raise RuntimeError(
                "InferTransformerDecoding packs its layers' values, which they lack under "
                "paddle.enable_static; use paddle.jit.to_static, or FasterTransformer.export_params"
            )
        sources = Sources(
            memory=require_tensor("enc_output", enc_output),
            memory_lengths=require_tensor("memory_seq_lens", memory_seq_lens),
        )
        return self._search.fused_layout(self._search.run(*self._model(), sources, trg_word).ids)
