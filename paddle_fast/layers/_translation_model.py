"""The parameters of PaddleNLP's TransformerModel, under its state keys."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle import nn

from .. import _checks
from .._tensors import require_tensor
from ..models import _transformer
from ..models._description import Record
from ..models._packing import DTYPES, check_names
from ..models._paddlenlp import fit_position_tables
from ..models._pdparams import NAME_MAP, read_pdparams
from ..ops._calls import Decoded, Tensor
from ._fused import FusedLayer
from ._inspect import describe_stack, require_plain
from ._search import SearchSettings


class WordEmbedding(nn.Layer):
    def __init__(self, vocabulary: int, width: int, pad_id: int) -> None:
        super().__init__()
        spread = nn.initializer.Normal(0.0, width**-0.5)
        self.word_embedding = nn.Embedding(
            vocabulary, width, pad_id, weight_attr=paddle.ParamAttr(initializer=spread)
        )

    def forward(self, word: Any) -> Any:
        return self.word_embedding(word) * self.word_embedding.weight.shape[1] ** 0.5


class PositionalEmbedding(nn.Layer):
    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        table = nn.initializer.Assign(_transformer.position_table(length, width))
        self.pos_encoder = nn.Embedding(
            length, width, weight_attr=paddle.ParamAttr(initializer=table)
        )
        self.pos_encoder.weight.stop_gradient = True

    def forward(self, position: Any) -> Any:
        return self.pos_encoder(position)


class TranslationModel(FusedLayer):
    """The base of the classes that take PaddleNLP's ten model arguments."""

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
        bos_id: int,
        eos_id: int,
        pad_id: int | None = None,
        **transformer_options: Any,
    ) -> None:
        super().__init__()
        for name, size in [
            ("src_vocab_size", src_vocab_size),
            ("trg_vocab_size", trg_vocab_size),
            ("max_length", max_length),
            ("num_encoder_layers", num_encoder_layers),
            ("num_decoder_layers", num_decoder_layers),
            ("n_head", n_head),
            ("d_model", d_model),
            ("d_inner_hid", d_inner_hid),
        ]:
            _checks.integer(name, size, 1)
        _checks.divisor("n_head", n_head, "d_model", d_model)
        if weight_sharing and src_vocab_size != trg_vocab_size:
            raise ValueError(
                f"the vocabulary sizes are {src_vocab_size} and {trg_vocab_size}; with "
                "weight_sharing they must be equal"
            )
        self.bos_id = _checks.integer("bos_id", bos_id, 0, trg_vocab_size - 1)
        self.eos_id = _checks.integer("eos_id", eos_id, 0, trg_vocab_size - 1)
        highest = min(src_vocab_size, trg_vocab_size) - 1
        self.pad_id = _checks.integer("pad_id", bos_id if pad_id is None else pad_id, 0, highest)
        self.trg_vocab_size = trg_vocab_size
        self.max_length = max_length
        self.n_head = n_head
        self.d_model = d_model
        self.weight_sharing = bool(weight_sharing)

        self.src_word_embedding = WordEmbedding(src_vocab_size, d_model, self.pad_id)
        self.src_pos_embedding = PositionalEmbedding(max_length, d_model)
        if weight_sharing:
            self.trg_word_embedding = self.src_word_embedding
            self.trg_pos_embedding = self.src_pos_embedding
        else:
            self.trg_word_embedding = WordEmbedding(trg_vocab_size, d_model, self.pad_id)
            self.trg_pos_embedding = PositionalEmbedding(max_length, d_model)
        self.transformer = nn.Transformer(
            d_model,
            n_head,
            num_encoder_layers,
            num_decoder_layers,
            d_inner_hid,
            dropout,
            **{"normalize_before": True, **transformer_options},
        )
        # paddle.nn.Transformer always ends its stacks with a norm; PaddleNLP's only if pre-norm.
        if not self.transformer.encoder.layers[0].normalize_before:
            self.transformer.encoder.norm = self.transformer.decoder.norm = None
        if not weight_sharing:
            self.linear = nn.Linear(d_model, trg_vocab_size, bias_attr=False)

    def _records(self) -> list[Record]:
        if not self.weight_sharing:
            require_plain("linear", self.linear, nn.Linear)
        return _transformer.translation_model(
            describe_stack(self.transformer.encoder, nn.TransformerEncoder, "transformer.encoder."),
            describe_stack(self.transformer.decoder, nn.TransformerDecoder, "transformer.decoder."),
            (self.src_word_embedding.word_embedding.weight.shape[0], self.trg_vocab_size),
            self.max_length,
            self.weight_sharing,
            self.pad_id,
            head_bias=not self.weight_sharing and self.linear.bias is not None,
        )

    def _decode(
        self, search: SearchSettings, src_word: Tensor, trg_word: Tensor | None = None
    ) -> Decoded:
        inputs = {"source": require_tensor("src_word", src_word)}
        return search.run(*self._model(), inputs, trg_word, pad_id=self.pad_id)

    def load(
        self,
        init_from_params: str | os.PathLike[str] | None = None,
        state_dict: Mapping[str, Any] | None = None,
    ) -> None:
        """Loads a TransformerModel's .pdparams file, or its state dict, which is left unchanged.

        It sets every parameter or, if the checkpoint does not fit, none.
        """
        if (init_from_params is None) == (state_dict is None):
            raise ValueError("load takes the path of a .pdparams file or a state_dict: one of them")
        if state_dict is None:
            arrays = _read(init_from_params)
        else:
            arrays = {
                name: _checks.array(name, value)
                for name, value in state_dict.items()
                if name != NAME_MAP
            }
        self._fit(arrays)
        for name, parameter in self.state_dict().items():
            values = paddle.to_tensor(arrays[name].astype(np.float32), place=parameter.place)
            parameter.set_value(values.astype(parameter.dtype))
        self.refresh()

    def export_params(self, init_from_params: str | os.PathLike[str], place: Any) -> None:
        """`load` for `paddle.enable_static`: writes what the op reads into the global scope.

        Call it after the program has been built and the start-up program has run.
        """
        if paddle.in_dynamic_mode():
            return self.load(init_from_params)
        arrays = _read(init_from_params)
        self._fit(arrays)
        self._weights.fill(arrays, place)

    def _fit(self, arrays: dict[str, np.ndarray]) -> None:
        """Gives a checkpoint this model's position tables, and refuses it if it does not fit."""
        parameters = self.state_dict()
        fit_position_tables(arrays, self.max_length, self.d_model)
        check_names(arrays, parameters)
        for name, parameter in parameters.items():
            if list(arrays[name].shape) != list(parameter.shape):
                raise ValueError(
                    f"the checkpoint's {name} has the shape {list(arrays[name].shape)}; the "
                    f"model's has {list(parameter.shape)}"
                )
            if (dtype := arrays[name].dtype) not in (*DTYPES.values(), np.float64):
                raise ValueError(f"the checkpoint's {name} is {dtype}; it must be a float type")
        source = arrays[_transformer.SOURCE_EMBEDDING]
        target = arrays[_transformer.TARGET_EMBEDDING]
        if self.weight_sharing and not np.array_equal(source, target, equal_nan=True):
            raise ValueError("weight_sharing is True, but the checkpoint's two embeddings differ")


def _read(path: Any) -> dict[str, np.ndarray]:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"the checkpoint's path is {path!r}; it must name a .pdparams file")
    return read_pdparams(path)
