"""PaddleNLP's TransformerGenerator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from paddle import Tensor

from ...base._devices import Place
from ...base._names import names_keywords
from .._fused_layer import fused_call
from ._checkpoints import Path, StateDict, TakesCheckpoints
from ._faster_transformer import FasterTransformer
from ._infer_model import InferTransformerModel
from ._search import strategy_of
from ._settings import PLAIN_SETTINGS, HasSettings
from ._translation_model import TranslationModel


class TransformerGenerator(HasSettings, TakesCheckpoints):
    """Beam search by a FasterTransformer or an InferTransformerModel, whichever PaddleNLP picks."""

    _SETTINGS = PLAIN_SETTINGS
    _KEY_PREFIX = "transformer."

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
        pad_id: int | None = None,
        beam_size: int = 4,
        max_out_len: int = 256,
        activation: str = "relu",
        normalize_before: bool = True,
        *,
        output_time_major: bool = True,
        use_ft: bool = True,
        beam_search_version: str = "v1",
        rel_len: bool = False,
        alpha: float = 0.6,
        diversity_rate: float = 0.0,
        use_fp16_decoding: bool = False,
    ) -> None:
        super().__init__()
        sizes = src_vocab_size, trg_vocab_size, max_length, num_encoder_layers, num_decoder_layers
        core = (*sizes, n_head, d_model, d_inner_hid, dropout, weight_sharing)
        common: dict[str, Any] = {
            "bos_id": bos_id,
            "eos_id": eos_id,
            "pad_id": pad_id,
            "beam_size": beam_size,
            "max_out_len": max_out_len,
            "rel_len": rel_len,
            "alpha": alpha,
            "diversity_rate": diversity_rate,
            "use_fp16_decoding": use_fp16_decoding,
        }
        self.transformer: TranslationModel
        if use_ft and activation == "relu" and normalize_before:
            strategy = strategy_of(beam_search_version)
            self.transformer = FasterTransformer(*core, decoding_strategy=strategy, **common)
        else:
            self.transformer = InferTransformerModel(
                *core,
                beam_search_version=beam_search_version,
                activation=activation,
                normalize_before=normalize_before,
                **common,
            )
        self.output_time_major = output_time_major
        self._set_read_only(use_ft=use_ft)

    def __setattr__(self, name: str, value: object) -> None:
        """A model that is assigned to `transformer` brings its search settings along."""
        super().__setattr__(name, value)
        if name == "transformer" and isinstance(value, TranslationModel):
            if "_search" in vars(self):
                value._search.assign("output_time_major", self.output_time_major)
            self._search = value._search
            self._set_read_only(**value._read_only)

    def load(self, path: Path | None = None, state_dict: StateDict | None = None) -> None:
        """Loads a TransformerModel's .pdparams file, or its state dict."""
        self._load(path, state_dict)

    def _place(self) -> Place:
        return self.transformer._place()

    def _fill_scope(self, arrays: Mapping[str, np.ndarray], place: Place) -> None:
        self.transformer._fill_scope(arrays, place)

    def refresh(self) -> None:
        """Makes the op's copies of the weights again; see FasterTransformer.refresh."""
        self.transformer.refresh()

    @fused_call
    def forward(self, src_word: Tensor, trg_word: Tensor | None = None) -> Tensor:
        """Returns ids [T, B, beams] or, without `output_time_major`, [B, T, beams]."""
        ids = self.transformer(src_word, trg_word)
        as_asked = self.output_time_major or isinstance(self.transformer, InferTransformerModel)
        return ids if as_asked else ids.transpose([1, 0, 2])
