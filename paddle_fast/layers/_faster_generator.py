"""FasterGenerator: the whole search in one op, over the parts of a user's own model."""

from __future__ import annotations

import inspect
from collections.abc import Generator
from typing import Any
from weakref import WeakValueDictionary

from paddle import Tensor, nn

from ..base import _checks
from ..base._names import right_name, unknown
from ..base._tensors import require_eager_mode, require_tensor
from ..base._tracing import untranslated
from ..engine._description import Record
from ..engine._facts import read_facts
from ..formats._checkpoint import OPTIONS, Profile
from ..generation import _graph, _options
from ..generation._loaded import Loaded
from ..generation._model import Model, model_of
from ..generation._results import Generation
from ..generation._stream import Token
from ..weights._formats import PRECISIONS
from ..weights._layer_weights import LayerWeights
from ._fused_layer import FusedLayer, fused_call
from ._parts import PartNames, Parts


class FasterGenerator(FusedLayer):
    """Generates from your encoder's output with your own layers, which it neither changes nor owns.

    A step's input is embedding_norm(embedding_scale * words[token] + positions[position_offset +
    step]). `options` are those of `generate`, and become its defaults. See docs/generator.md.
    """

    _PART_NAMES = PartNames()

    @untranslated
    def __init__(
        self,
        decoder: nn.Layer | list[nn.Layer],
        word_embedding: nn.Embedding | Tensor,
        head: nn.Linear | nn.Embedding | Tensor,
        positions: nn.Embedding | Tensor | None = None,
        start_id: int = 0,
        end_id: int | list[int] | None = 1,
        embedding_scale: float = 1.0,
        position_offset: int = 0,
        embedding_norm: nn.LayerNorm | None = None,
        precision: str = "auto",
        **options: object,
    ) -> None:
        super().__init__()
        for name in options:
            if name not in OPTIONS and right_name(name, _ARGUMENTS):
                raise TypeError(unknown("FasterGenerator", name, _ARGUMENTS))
        self._precision = _checks.choice("precision", precision, PRECISIONS)
        scale = _checks.real("embedding_scale", embedding_scale)
        offset = _checks.integer("position_offset", position_offset)
        if offset and positions is None:
            raise ValueError(f"position_offset={offset} would have no effect: it needs positions")
        tables = word_embedding, positions, head
        # The tuple keeps Paddle from registering the parts as sublayers.
        self._parts = (Parts(self._PART_NAMES, decoder, tables, scale, offset, embedding_norm),)
        self._bind_weights(LayerWeights(precision), None)
        self._start_id = _checks.integer("start_id", start_id, 0, self._root().vocabulary - 1)
        end_id = [] if end_id is None else _checks.plain(end_id)
        self._end_ids = list(_options.read_end_ids("end_id", end_id, self._root().vocabulary))
        self._options = {name: _checks.plain(value) for name, value in options.items()}
        if options:
            defaults = _options.require_fixed(self._profile(), self._options, "be a default")
            _graph.check(self._loaded(), defaults)

    def __setattr__(self, name: str, value: object) -> None:
        # A user's subclass may have a use for these names.
        public = type(self) is FasterGenerator and not name.startswith("_")
        if public and right_name(name, [*_ARGUMENTS, *OPTIONS]):
            raise AttributeError(
                f"{name} cannot be set on a FasterGenerator; make a new one with it"
            )
        super().__setattr__(name, value)

    def _root(self) -> Parts:
        return self._parts[0]

    def _records(self) -> list[Record]:
        return self._root().records()

    def _sync_weights(self) -> None:
        super()._sync_weights()
        self._root().check()

    def _model(self, may_wait: bool = True) -> tuple[str, list[Tensor]]:
        if not self._root().has_values:
            raise RuntimeError(
                "the search packs its parts' values, which they lack under paddle.enable_static "
                "and LazyGuard; use paddle.jit.to_static, or FasterTransformer.export_params"
            )
        return super()._model(may_wait)

    def _profile(self) -> Profile:
        parts = self._root()
        start_id = self._start_id if read_facts(self._weights.description).memory_width else None
        sizes = parts.vocabulary, parts.vocabulary
        defaults = {"eos_token_id": self._end_ids}
        return Profile("hugging_face", *sizes, start_id, None, parts.max_positions, defaults)

    @fused_call
    def _loaded(self) -> Loaded:
        """Returns the model with the parts' present values."""
        description, weights = self._model()
        profile = self._weights.cached(
            "profile", lambda: _options.with_defaults(self._profile(), self._options)
        )
        # Calls that overlap get the same object, and so share their steps. A session reads the
        # copies that there were when it opened, so no later call may get it after a write.
        models = self._weights.cached("models", WeakValueDictionary[int, Loaded])
        loaded = Loaded(description, weights, profile, None, self._precision, None)
        return models.setdefault(self._weights.packings, loaded)

    def _eager_model(self, method: str) -> Model:
        require_eager_mode(f"{method} runs", "in a graph, call the FasterGenerator itself")
        return model_of(self._loaded())

    @untranslated
    def generate(self, memory: object, memory_lengths: object = None, **options: Any) -> Generation:
        """Searches from the encoder's output [B, S, D], whose rows have the lengths [B].

        The options and the result are those of `Model.generate`.
        """
        lengths = () if memory_lengths is None else (memory_lengths,)
        return self._eager_model("generate").generate(memory, *lengths, **options)

    @untranslated
    def stream(
        self, memory: object, memory_lengths: object = None, **options: Any
    ) -> Generator[Token, None, None]:
        """Yields the tokens of `generate` as they are made."""
        lengths = () if memory_lengths is None else (memory_lengths,)
        return self._eager_model("stream").stream(memory, *lengths, **options)

    @untranslated
    def score(
        self, memory: object, targets: object, memory_lengths: object = None
    ) -> list[list[float]]:
        """The log-probability of each token of each row's target, which has no start token."""
        return self._eager_model("score").score(memory, targets, memory_lengths)

    @fused_call
    def forward(
        self, memory: Tensor, memory_lengths: Tensor | None = None, **options: object
    ) -> tuple[Tensor, Tensor, Tensor]:
        """This is `generate` on tensors, which a static graph can hold.

        It returns int32 ids [B, K, T], their int32 lengths [B, K] and float32 scores [B, K].
        """
        require_tensor("memory", memory)
        if memory_lengths is not None:
            require_tensor("memory_lengths", memory_lengths)
        return _graph.search_with_keywords(self._loaded(), memory, memory_lengths, options)


_ARGUMENTS = list(inspect.signature(FasterGenerator.__init__).parameters)[1:-1]
