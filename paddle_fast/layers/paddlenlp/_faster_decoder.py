"""PaddleNLP's FasterDecoder, as a greedy and beam generator."""

from __future__ import annotations

from typing import cast

from paddle import Tensor, nn

from ...base._names import names_keywords
from ...weights._layer_weights import LayerWeights
from .._fused_layer import fused_call
from ._decoder import InferTransformerDecoder, get_op_cache_config
from ._search import Search, strategy_of
from ._translation_model import TranslationModel


class FasterDecoder(TranslationModel):
    """A translation model whose encoder and whole search run in one `fusion_decoding` call.

    `use_fp16_decoder` stores the op's copy of the matrices as float16; the parameters stay as they
    are. `use_batch_major_op_cache` changes no result, since the op keeps its own cache.
    """

    _SETTINGS = ("beam_search_version", "beam_size", "max_out_len", "rel_len", "alpha")

    @names_keywords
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
        sizes = src_vocab_size, trg_vocab_size, max_length, num_encoder_layers, num_decoder_layers
        core = (*sizes, n_head, d_model, d_inner_hid, dropout, weight_sharing)
        super().__init__(*core, bos_id, eos_id)
        strategy = strategy_of(beam_search_version)
        self._search = Search(
            bos_id, eos_id, bos_id, strategy, beam_size, max_out_len, rel_len, alpha
        )
        size = d_model // n_head
        batch_major, x = get_op_cache_config(use_batch_major_op_cache, size, use_fp16_decoder)
        self._set_read_only(
            size_per_head=size,
            use_fp16_decoder=use_fp16_decoder,
            use_batch_major_op_cache=batch_major,
            x=x,
        )
        self._bind_weights(LayerWeights("float16" if use_fp16_decoder else "auto"), decoder_lib)
        decoder = cast(nn.TransformerDecoder, self.transformer.decoder)
        self._sub_layers["decoder"] = InferTransformerDecoder(
            decoder, n_head, size, None, use_fp16_decoder, batch_major
        )

    @property
    def decoder(self) -> InferTransformerDecoder:
        """This layer runs one step of `transformer.decoder`, for a loop of the caller's own."""
        step = self._sub_layers["decoder"]
        step._decoder = (self.transformer.decoder,)
        return step

    @fused_call
    def forward(self, src_word: Tensor) -> tuple[Tensor, Tensor]:
        """Maps ids [B, S], padded with `bos_id`, to int64 ids [B, K, T] and float32 scores [B, K].

        The best hypothesis comes first. Each is without BOS and filled out with EOS.
        """
        decoded = self._decode(self._search, src_word)
        return decoded.ids.astype("int64"), decoded.scores
