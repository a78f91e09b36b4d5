"""PaddleNLP's FasterTransformer."""

from __future__ import annotations

from typing import cast

from paddle import Tensor, nn

from ...base._names import names_keywords
from ...weights._layer_weights import LayerWeights
from .._fused_layer import fused_call
from ._decoding import InferTransformerDecoding
from ._embeddings import TiedProjection
from ._settings import FUSED_SETTINGS
from ._translation_model import TranslationModel


class FasterTransformer(TranslationModel):
    """A translation model whose encoder and whole search run in one `fusion_decoding` call.

    The float16 options apply to the op's copy of the matrices; the parameters stay as they are.
    The encoder is always fused, so `enable_fast_encoder` only lets `use_fp16_encoder` act.
    """

    _SETTINGS = FUSED_SETTINGS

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
        attn_dropout: float | None = None,
        act_dropout: float | None = None,
        bos_id: int = 0,
        eos_id: int = 1,
        pad_id: int | None = None,
        decoding_strategy: str = "beam_search",
        beam_size: int = 4,
        topk: int = 1,
        topp: float = 0.0,
        max_out_len: int = 256,
        diversity_rate: float = 0.0,
        decoding_lib: str | None = None,
        use_fp16_decoding: bool = False,
        enable_fast_encoder: bool = False,
        use_fp16_encoder: bool = False,
        rel_len: bool = False,
        alpha: float = 0.6,
    ) -> None:
        sizes = src_vocab_size, trg_vocab_size, max_length, num_encoder_layers, num_decoder_layers
        core = (*sizes, n_head, d_model, d_inner_hid, dropout, weight_sharing)
        super().__init__(
            *core, bos_id, eos_id, pad_id, attn_dropout=attn_dropout, act_dropout=act_dropout
        )
        use_fp16_encoder = enable_fast_encoder and use_fp16_encoder
        self._set_read_only(
            decoding_lib=decoding_lib,
            use_fp16_decoding=use_fp16_decoding,
            enable_fast_encoder=enable_fast_encoder,
            use_fp16_encoder=use_fp16_encoder,
        )
        model = *self._decoding_parts(), num_decoder_layers, n_head, d_model, bos_id, eos_id
        search = decoding_strategy, beam_size, topk, topp, max_out_len, diversity_rate
        decoding = self._sub_layers["decoding"] = InferTransformerDecoding(
            *model, *search, decoding_lib, use_fp16_decoding, rel_len, alpha
        )
        self._search = decoding._search
        float16 = ("transformer.encoder.",) if use_fp16_encoder else ()
        self._bind_weights(LayerWeights("float16" if use_fp16_decoding else "auto", float16), None)

    def _decoding_parts(
        self,
    ) -> tuple[nn.TransformerDecoder, nn.Embedding, nn.Embedding, nn.Linear]:
        words, positions = self.trg_word_embedding, self.trg_pos_embedding
        decoder = cast(nn.TransformerDecoder, self.transformer.decoder)
        return decoder, words.word_embedding, positions.pos_encoder, self.linear

    @property
    def decoding(self) -> InferTransformerDecoding:
        """This layer runs the model's search after an encoder of the caller's own."""
        decoding = self._sub_layers["decoding"]
        decoding._set_parts(*self._decoding_parts())
        return decoding

    @property
    def decoding_linear(self) -> nn.Linear | TiedProjection:
        return self.linear

    @fused_call
    def forward(self, src_word: Tensor, trg_word: Tensor | None = None) -> Tensor:
        """Maps ids [B, S], padded with `pad_id`, to int32 ids [T, B, K], best beam first.

        v2 gives [T, B, 2K], whose last K columns are EOS, and sampling [T, B]. `trg_word` [B, P]
        is a prefix to force, padded with `bos_id`.
        """
        return self._search.fused_layout(self._decode(self._search, src_word, trg_word).ids)
