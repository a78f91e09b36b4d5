"""PaddleNLP's TransformerGenerator."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from typing import Any

import paddle
from paddle import nn

from .. import _checks
from ..models._paddlenlp import BEAM_RULES
from ..ops._calls import Tensor
from ..ops._tracing import untranslated
from ._faster_transformer import FasterTransformer
from ._search import SearchSettings, beam_search
from ._translation_model import TranslationModel
from ._weights import LayerWeights

_STRATEGIES = {rule: strategy for strategy, rule in BEAM_RULES.items()}

_DEFAULTS: dict[str, Any] = {
    "output_time_major": True,
    "use_ft": True,
    "beam_search_version": "v1",
    "rel_len": False,
    "alpha": 0.6,
    "diversity_rate": 0.0,
    "use_fp16_decoding": False,
}


class _InferTransformerModel(TranslationModel):
    """The same op, with the result of PaddleNLP's plain-Paddle class, time-major."""

    def __init__(self, search: SearchSettings, half: bool, *model: Any, **layers: Any) -> None:
        super().__init__(*model, **layers)
        self._search = search
        self._start(LayerWeights("float16" if half else "auto"), None)

    @untranslated
    def forward(self, src_word: Tensor, trg_word: Tensor | None = None) -> Tensor:
        ids = self._decode(self._search, src_word, trg_word).ids.transpose([2, 0, 1])
        if self._search.fields["rule"] == "v1":
            return ids.astype("int64")
        return paddle.concat([ids[:1] * 0 + self.bos_id, ids]).astype(src_word.dtype)


class TransformerGenerator(nn.Layer):
    """Beam search, with the layout of the class that PaddleNLP would pick. Both run as one op."""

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
        pad_id: int | None = None,
        beam_size: int = 4,
        max_out_len: int = 256,
        activation: str = "relu",
        normalize_before: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        if unknown := sorted(set(kwargs) - set(_DEFAULTS)):
            warnings.warn(f"TransformerGenerator has no use for {', '.join(unknown)}", stacklevel=2)
        o = {**_DEFAULTS, **kwargs}
        version = _checks.choice("beam_search_version", o["beam_search_version"], _STRATEGIES)
        _checks.choice("activation", activation, ["relu", "gelu", "silu", "swish"])
        self.output_time_major = _checks.flag("output_time_major", o["output_time_major"])
        sizes = src_vocab_size, trg_vocab_size, max_length, num_encoder_layers, num_decoder_layers
        core = (*sizes, n_head, d_model, d_inner_hid, dropout, weight_sharing)
        self.transformer: TranslationModel
        if o["use_ft"] and activation == "relu" and normalize_before:
            self.transformer = FasterTransformer(
                *core,
                bos_id=bos_id,
                eos_id=eos_id,
                pad_id=pad_id,
                decoding_strategy=_STRATEGIES[version],
                beam_size=beam_size,
                max_out_len=max_out_len,
                diversity_rate=o["diversity_rate"],
                use_fp16_decoding=o["use_fp16_decoding"],
                rel_len=o["rel_len"],
                alpha=o["alpha"],
            )
        else:
            rel_len = version == "v2" and o["rel_len"]
            search = beam_search(
                version,
                bos_id,
                eos_id,
                beam_size,
                max_out_len,
                rel_len,
                o["alpha"],
                o["diversity_rate"],
                pad_id,
            )
            self.transformer = _InferTransformerModel(
                search,
                o["use_fp16_decoding"],
                *core,
                bos_id,
                eos_id,
                pad_id,
                activation=activation,
                normalize_before=normalize_before,
            )

    def load(
        self,
        path: str | os.PathLike[str] | None = None,
        state_dict: Mapping[str, Any] | None = None,
    ) -> None:
        """Loads a TransformerModel's .pdparams file, or its state dict."""
        self.transformer.load(path, state_dict)

    def refresh(self) -> None:
        """Makes the op's copies of the weights again; see FasterTransformer.refresh."""
        self.transformer.refresh()

    @untranslated
    def forward(self, src_word: Tensor, trg_word: Tensor | None = None) -> Tensor:
        """Ids [T, B, beams] or, without `output_time_major`, [B, T, beams]."""
        ids = self.transformer(src_word, trg_word)
        return ids if self.output_time_major else ids.transpose([1, 0, 2])
