"""The parameters of PaddleNLP's TransformerModel, under its state keys."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from paddle import Tensor, nn

from ...base import _checks
from ...base._devices import Place
from ...base._tensors import require_tensor
from ...engine._calls import Decoded
from ...engine._description import Record
from ...engine._requests import Sources
from .._describe import describe_stack
from .._fused_layer import FusedLayer
from .._plain import refuse_hooks, require_plain
from .._tables import Part, Tables
from ._checkpoints import Path, StateDict, TakesCheckpoints
from ._embeddings import (
    PositionalEmbedding,
    TiedProjection,
    WordEmbedding,
    projecting_layer,
    require_wrapper,
)
from ._search import Search
from ._settings import HasSettings


class TranslationModel(HasSettings, TakesCheckpoints, FusedLayer):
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
        highest = min(src_vocab_size, trg_vocab_size) - 1
        self._set_read_only(
            bos_id=_checks.integer("bos_id", bos_id, 0, trg_vocab_size - 1),
            eos_id=_checks.integer("eos_id", eos_id, 0, trg_vocab_size - 1),
            pad_id=_checks.integer("pad_id", bos_id if pad_id is None else pad_id, 0, highest),
            trg_vocab_size=trg_vocab_size,
            max_length=max_length,
            num_decoder_layers=num_decoder_layers,
            n_head=n_head,
            d_model=d_model,
            emb_dim=d_model,
            weight_sharing=bool(weight_sharing),
            activation=transformer_options.get("activation", "relu"),
            normalize_before=transformer_options.get("normalize_before", True),
        )
        self.dropout = dropout

        self.src_word_embedding = WordEmbedding(src_vocab_size, d_model, self.pad_id)
        self.src_pos_embedding = PositionalEmbedding(max_length, d_model)
        if weight_sharing:
            self.trg_word_embedding = self.src_word_embedding
            self.trg_pos_embedding = self.src_pos_embedding
        else:
            self.trg_word_embedding = WordEmbedding(trg_vocab_size, d_model, self.pad_id)
            self.trg_pos_embedding = PositionalEmbedding(max_length, d_model)
        sizes = d_model, n_head, num_encoder_layers, num_decoder_layers, d_inner_hid
        options = {"normalize_before": True, **transformer_options}
        self.transformer = nn.Transformer(*sizes, dropout, **options)
        # paddle.nn.Transformer always ends its stacks with a norm; PaddleNLP's only if pre-norm.
        if not self.transformer.encoder.layers[0].normalize_before:
            self.transformer.encoder.norm = self.transformer.decoder.norm = None
        if not weight_sharing:
            self.linear = nn.Linear(d_model, trg_vocab_size, bias_attr=False)

    def __getattr__(self, name: str) -> Any:
        """With shared weights there is no `linear` sublayer, so the embedding stands in."""
        if name == "linear" and name not in vars(self).get("_sub_layers", [name]):
            return TiedProjection(self.trg_word_embedding.word_embedding)
        return super().__getattr__(name)

    def _records(self) -> list[Record]:
        # The op bypasses these sublayers of a subclass too, so a hook on them would be lost.
        for name, part in self._sub_layers.items():
            if name in ("decoder", "decoding") and isinstance(part, FusedLayer | HasSettings):
                require_plain(name, part, type(part))
        refuse_hooks("transformer", stacks := self.transformer)
        encoder = describe_stack(stacks.encoder, nn.TransformerEncoder, "transformer.encoder.")
        decoder = describe_stack(stacks.decoder, nn.TransformerDecoder, "transformer.decoder.")
        width = decoder[0][1]["width"]
        tables, embeddings = Tables(width), {}
        for side in ("trg", "src"):
            names = f"{side}_word_embedding", f"{side}_pos_embedding"
            words, positions = (getattr(self, name) for name in names)
            require_wrapper(names[0], words, WordEmbedding, width)
            require_wrapper(names[1], positions, PositionalEmbedding, width)
            embeddings[side] = tables.embedding(
                Part(f"{names[0]}.word_embedding", words.word_embedding),
                width**0.5,
                Part(f"{names[1]}.pos_encoder", positions.pos_encoder),
            )
        head = tables.head(Part("linear", projecting_layer(self.linear)))
        return [*encoder, embeddings["src"], *decoder, embeddings["trg"], head]

    def _decode(self, search: Search, src_word: Tensor, trg_word: Tensor | None = None) -> Decoded:
        sources = Sources(require_tensor("src_word", src_word), pad_id=self.pad_id)
        return search.run(*self._model(), sources, trg_word)

    def load(
        self, init_from_params: Path | None = None, state_dict: StateDict | None = None
    ) -> None:
        """Loads a TransformerModel's .pdparams file, or its state dict, which is left unchanged.

        It sets every parameter or, if the checkpoint does not fit, none.
        """
        self._load(init_from_params, state_dict)

    def export_params(self, init_from_params: Path, place: Place) -> None:
        """This is `load` for `paddle.enable_static`: it writes the values into the global scope.

        Call it after the program has been built and the start-up program has run.
        """
        self._load(init_from_params, None, place)

    def _fill_scope(self, arrays: Mapping[str, np.ndarray], place: Place) -> None:
        self._weights.fill(arrays, place)
