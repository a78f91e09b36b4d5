"""PaddleNLP's InferTransformerModel. The original is plain Paddle, and this one runs as one op."""

from __future__ import annotations

from dataclasses import replace

import paddle
from paddle import Tensor

from ...base import _checks
from ...base._names import names_keywords
from ...base._tensors import may_equal, require_tensor
from ...weights._layer_weights import LayerWeights
from .._fused_layer import fused_call
from ._search import Search, strategy_of
from ._settings import PLAIN_SETTINGS
from ._translation_model import TranslationModel

# Without a `max_len`, beam_search_v2 makes at most this many tokens more than the source has.
_EXTRA_TOKENS = 20


class InferTransformerModel(TranslationModel):
    """A translation model whose encoder and beam search run in one `fusion_decoding` call."""

    _SETTINGS = PLAIN_SETTINGS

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
        beam_size: int = 4,
        max_out_len: int = 256,
        output_time_major: bool = False,
        beam_search_version: str = "v1",
        activation: str = "relu",
        normalize_before: bool = True,
        *,
        rel_len: bool = False,
        alpha: float = 0.6,
        diversity_rate: float = 0.0,
        use_fp16_decoding: bool = False,
    ) -> None:
        sizes = src_vocab_size, trg_vocab_size, max_length, num_encoder_layers, num_decoder_layers
        core = (*sizes, n_head, d_model, d_inner_hid, dropout, weight_sharing)
        super().__init__(
            *core,
            bos_id,
            eos_id,
            pad_id,
            attn_dropout=attn_dropout,
            act_dropout=act_dropout,
            activation=_checks.choice("activation", activation, ["relu", "gelu", "silu", "swish"]),
            normalize_before=normalize_before,
        )
        self._set_read_only(use_fp16_decoding=use_fp16_decoding)
        strategy = strategy_of(beam_search_version)
        beams = beam_size, max_out_len, rel_len, alpha, diversity_rate
        settings = bos_id, eos_id, self.pad_id, strategy, *beams
        self._search = Search(*settings, output_time_major=output_time_major, plain=True)
        self._bind_weights(LayerWeights("float16" if use_fp16_decoding else "auto"), None)

    @fused_call
    def forward(self, src_word: Tensor, trg_word: Tensor | None = None) -> Tensor:
        """Maps ids [B, S] to ids [B, T, K], best beam first. With v2 they start with BOS.

        Both inputs are padded with `pad_id`. `trg_word` [B, P] is a prefix to force.
        """
        if self.beam_search_version == "v1":
            ids = self._decode(self._search, src_word, trg_word).ids.astype("int64")
        else:
            lengths = None
            if trg_word is not None:
                forced = require_tensor("trg_word", trg_word) != self.pad_id
                lengths = forced.astype("int32").sum(-1)
            search = self.beam_size, self.max_out_len, self.alpha
            ids, _ = self.beam_search_v2(src_word, *search, trg_word, lengths)
        return ids.transpose([2, 0, 1] if self.output_time_major else [0, 2, 1])

    @fused_call
    def beam_search_v2(
        self,
        src_word: Tensor,
        beam_size: int = 4,
        max_len: int | None = None,
        alpha: float = 0.6,
        trg_word: Tensor | None = None,
        trg_length: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns ids [B, K, 1 + T], which start with BOS, and their scores [B, K].

        `trg_length` [B] has the number of tokens to force from each row of `trg_word`.
        """
        search = replace(
            self._search,
            decoding_strategy=strategy_of("v2"),
            beam_size=beam_size,
            max_out_len=_EXTRA_TOKENS if max_len is None else _checks.integer("max_len", max_len),
            rel_len=max_len is None or self.rel_len,
            alpha=alpha,
        )
        if trg_word is not None and trg_length is not None:
            ones = paddle.ones_like(require_tensor("trg_word", trg_word))
            lengths = require_tensor("trg_length", trg_length).astype(ones.dtype).reshape([-1, 1])
            if not may_equal(ones.shape, [lengths.shape[0], -1]):
                raise ValueError(
                    f"trg_word and trg_length have the shapes {trg_word.shape} and "
                    f"{trg_length.shape}; they must be [B, P] and [B]"
                )
            trg_word = paddle.where(ones.cumsum(1).astype(ones.dtype) <= lengths, trg_word, -ones)
            search.prefix_pad_id = -1
        decoded = self._decode(search, src_word, trg_word)
        self._search.traced |= search.traced
        ids = paddle.concat([decoded.ids[:, :, :1] * 0 + self.bos_id, decoded.ids], 2)
        return ids.astype(src_word.dtype), decoded.scores
