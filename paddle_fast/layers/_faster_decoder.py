"""PaddleNLP's FasterDecoder, as a greedy and beam generator."""

from __future__ import annotations

import os

from .. import _checks
from .._options import MAX_BEAMS
from .._tensors import require_tensor
from ..ops import _library
from ..ops._calls import Tensor, fusion_decoding
from ._translation_model import TranslationModel
from ._weights import LayerWeights


class FasterDecoder(TranslationModel):
    """A translation model whose encoder and whole search run in one `fusion_decoding` call.

    `use_fp16_decoder` stores the op's copy of the matrices as float16; the parameters stay as they
    are. `use_batch_major_op_cache` changes no result, since the op keeps its own cache.
    """

    def __init__(
        self,
        src_vocab_size: int,
        trg_vocab_size: int,
        max_length: int,
        num_encoder_layers: int,
        num_decoder_layers: int,
        n_head: int,
        d_model: int,
        d_inner_hid: int,
        dropout: float,
        weight_sharing: bool,
        bos_id: int = 0,
        eos_id: int = 1,
        max_out_len: int = 256,
        decoder_lib: str | None = None,
        use_fp16_decoder: bool = False,
        use_batch_major_op_cache: bool = False,
        beam_size: int = 1,
        beam_search_version: str = "v1",
        alpha: float = 0.6,
        rel_len: bool = False,
    ) -> None:
        super().__init__(
            src_vocab_size,
            trg_vocab_size,
            max_length,
            num_encoder_layers,
            num_decoder_layers,
            n_head,
            d_model,
            d_inner_hid,
            dropout,
            weight_sharing,
            bos_id,
            eos_id,
        )
        self.rel_len = _checks.flag("rel_len", rel_len)
        self.max_out_len = _checks.integer("max_out_len", max_out_len, 0 if rel_len else 1)
        self.beam_size = _checks.integer("beam_size", beam_size, 1, MAX_BEAMS)
        self.beam_search_version = _checks.choice(
            "beam_search_version", beam_search_version, ["v1", "v2"]
        )
        self.alpha = _checks.real("alpha", alpha)
        _library.register(decoder_lib)
        self._weights = LayerWeights(self._records(), "float16" if use_fp16_decoder else "auto")

    def load(self, init_from_params: str | os.PathLike[str]) -> None:
        """Loads a TransformerModel's .pdparams file."""
        self._load_file(init_from_params)
        self.refresh()

    def refresh(self) -> None:
        """Packs the weights again. Needed only after editing single elements in place."""
        self._weights.refresh()

    def forward(self, src_word: Tensor) -> tuple[Tensor, Tensor]:
        """From ids [B, S], padded with `bos_id`, to ids int64 [B, K, T] and scores float32 [B, K].

        The best hypothesis comes first. Each is without BOS and filled out with EOS.
        """
        fields = {
            "rule": self.beam_search_version,
            "beams": self.beam_size,
            "returned": self.beam_size,
            "max_new_tokens": self.max_out_len,
            "relative_length": self.rel_len,
            "length_penalty": self.alpha,
            "pad_id": self.pad_id,
            "start_id": self.bos_id,
            "fill_id": self.eos_id,
            "end_ids": self.eos_id,
        }
        inputs = {"source": require_tensor("src_word", src_word)}
        weights = self._weights.tensors(self)
        decoded = fusion_decoding(self._weights.description, weights, inputs, fields)
        return decoded.ids.astype("int64"), decoded.scores
