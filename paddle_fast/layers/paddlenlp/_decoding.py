"""PaddleNLP's InferTransformerDecoding: the whole search, after the caller's own encoder."""

from __future__ import annotations

from typing import Any

from paddle import Tensor, nn

from ...base import _checks
from ...base._devices import Place
from ...base._names import names_keywords
from ...base._tensors import require_tensor
from ...engine._library import load_ops_preferring
from ...engine._requests import Sources
from .._faster_generator import FasterGenerator
from .._fused_layer import fused_call
from .._parts import PartNames
from ._embeddings import TiedProjection, projecting_layer
from ._search import Search
from ._settings import FUSED_SETTINGS, HasSettings


class _Generator(FasterGenerator):
    _PART_NAMES = PartNames(positions="positional_embedding", head="linear", scale="sqrt(d_model)")


class InferTransformerDecoding(HasSettings):
    """A FasterGenerator with PaddleNLP's embedding scale, search rules and layout of results."""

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
        load_ops_preferring(decoding_lib)
        self._precision = "float16" if use_fp16_decoding else "auto"
        self._scale = _checks.integer("d_model", d_model, 1) ** 0.5
        self._set_parts(decoder, word_embedding, positional_embedding, linear)
        (_, stack), *parts, (_, head) = self._generator._records()
        if not stack["memory_width"]:
            raise TypeError("decoder has no attention to the encoder; it must be a decoder stack")
        heads = [fields["heads"] for kind, fields in parts if kind == "self_attention"]
        for name, given, actual in [
            ("num_decoder_layers", num_decoder_layers, len(heads)),
            ("n_head", n_head, heads[0]),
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

    def _set_parts(self, *given: Any) -> None:
        """Takes the decoder, the two embeddings and the projection, in the constructor's order."""
        decoder, words, positions, linear = given
        given = decoder, words, positions, projecting_layer(linear)
        if list(map(id, given)) != list(map(id, vars(self).get("_given", ()))):
            settings = {"embedding_scale": self._scale, "precision": self._precision}
            self._generator = _Generator(decoder, words, given[3], positions, 0, None, **settings)
            self._given = given  # The tuple keeps Paddle from registering these as sublayers.

    def _place(self) -> Place:
        return self._generator._place()

    def refresh(self) -> None:
        """Makes the op's copies of the weights again, after an unreported write."""
        self._generator.refresh()

    @fused_call
    def forward(
        self, enc_output: Tensor, memory_seq_lens: Tensor, trg_word: Tensor | None = None
    ) -> Tensor:
        """Maps the encoder's output [B, S, D] and its lengths [B] to FasterTransformer's ids."""
        sources = Sources(
            memory=require_tensor("enc_output", enc_output),
            memory_lengths=require_tensor("memory_seq_lens", memory_seq_lens),
        )
        decoded = self._search.run(*self._generator._model(), sources, trg_word)
        return self._search.fused_layout(decoded.ids)
