"""A layer whose parameters are the entries of a FasterTransformer `.w` list."""

from __future__ import annotations

import collections
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import paddle

from ...base import _checks
from ...base._devices import find_place, place_of
from ...base._dtypes import DTYPES
from ...base._tensors import dtype_name, require_eager_mode, require_tensor, to_array, to_tensor
from ...engine import _ranks
from ...engine._calls import Tensor
from ...engine._description import Record, Weight
from ...engine._split import Split
from ...families._ft_t5 import ACTIVATIONS, describe
from ...families._t5 import check_buckets
from ...formats._ft_layout import SLOTS, Part, PartArrays, Stack, list_parts, own_parts
from ...weights._layer_weights import LayerWeights
from ...weights._sharding import SlicedArrays, whole_name
from ...weights._writes import in_paddle_memory
from .._fused_layer import FusedLayer


def read_stack(
    side: str,
    *,
    head_num: int,
    head_size: int,
    inter_size: int,
    mem_d_model: int,
    d_model: int,
    num_layer: int,
    vocab_size: int,
    q_scaling: float,
    num_bucket: int,
    num_expert: int,
    moe_layer_index: Sequence[int],
    max_distance: int,
    t5_with_bias: bool,
    position_embedding_type: int,
    moe_k: int,
    activation_type: str,
    tie_word_embeddings: bool,
    adapter_inter_size: int,
    adapter_norm_position: str,
) -> Stack:
    activation, gated = ACTIVATIONS[_checks.choice("activation_type", activation_type, ACTIVATIONS)]
    layers = _checks.integer("num_layer", num_layer, 1)
    expert_layers = frozenset(_checks.token_ids("moe_layer_index", moe_layer_index, layers))
    if expert_layers and gated:
        raise ValueError(f"activation_type is {activation_type!r}, but experts cannot be gated")
    least = 1 if expert_layers else 0
    stack = Stack(
        side=side,
        layers=layers,
        width=_checks.integer("d_model", d_model, 1),
        vocabulary=_checks.integer("vocab_size", vocab_size, 1),
        heads=_checks.integer("head_num", head_num, 1),
        head_size=_checks.integer("head_size", head_size, 1),
        inner=_checks.integer("inter_size", inter_size, 1),
        memory_width=_checks.integer("mem_d_model", mem_d_model, 1),
        buckets=_checks.integer("num_bucket", num_bucket, 1),
        absolute=_checks.switch("position_embedding_type", position_embedding_type),
        with_bias=_checks.switch("t5_with_bias", t5_with_bias),
        gated=gated,
        experts=_checks.integer("num_expert", num_expert, least),
        expert_layers=expert_layers,
        adapter_inner=_checks.integer("adapter_inter_size", adapter_inter_size),
        activation=activation,
        max_distance=_checks.integer("max_distance", max_distance),
        q_scaling=_checks.positive("q_scaling", q_scaling),
        chosen_experts=_checks.integer("moe_k", moe_k, least, num_expert if least else None),
        adapter_position=_checks.choice(
            "adapter_norm_position", adapter_norm_position, ["pre", "post"]
        ),
        tied=_checks.switch("tie_word_embeddings", tie_word_embeddings),
    )
    if not stack.absolute:
        check_buckets("num_bucket", num_bucket, max_distance)
    return stack


def read_entries(name: str, side: str, given: Any) -> list[Tensor]:
    """Tensors stay what they are; arrays are copied."""
    if len(entries := _checks.sequence(name, given)) != len(SLOTS[side]):
        raise ValueError(
            f"{name} has {len(entries)} entries; it needs {len(SLOTS[side])}, as a weight class's "
            ".w has once it is loaded"
        )
    for number, entry in enumerate(entries):
        if isinstance(entry, np.ndarray):
            entries[number] = in_paddle_memory(to_tensor(entry.copy(), find_place(None)))
        dtype = require_tensor(f"{name}[{number}]", entries[number]).dtype
        if dtype not in [getattr(paddle, one) for one in DTYPES]:
            raise ValueError(f"{name}[{number}] is {dtype}; it must be {' or '.join(DTYPES)}")
    return entries


class _Entries(LayerWeights):
    """Finds each part as a stretch of a parameter."""

    def __init__(self, side: str, parts: list[Part]) -> None:
        super().__init__("auto")
        self._side, self._parts = side, parts
        self._starts: dict[Part, int] = {}
        self.sizes: dict[str, int] = collections.Counter()
        for part in parts:
            self._starts[part] = self.sizes[part.role]
            self.sizes[part.role] += part.size
        self._by_name = PartArrays(parts, self._read)
        self._by_role: dict[str, Tensor] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Entries, (self._side, self._parts)

    def _find(self, root: paddle.nn.Layer, name: str) -> Tensor:
        role = self._by_name.places[whole_name(name)][0].role
        self._by_role[role] = root._parameters[f"w_{SLOTS[self._side].index(role)}"]
        return self._by_role[role]

    def _read(self, part: Part, expert: int) -> np.ndarray:
        size = part.size // (part.experts or 1)
        start = self._starts[part] + expert * size
        return to_array(self._by_role[part.role].detach().reshape([-1])._slice(start, start + size))

    def _arrays(self) -> Mapping[str, np.ndarray]:
        return SlicedArrays(self._by_name)

    def _fixed_dtype(self, weight: Weight) -> str:
        return dtype_name(self._parameters[weight.names[0]])


class StackLayer(FusedLayer):
    """Entry n of the list is the parameter `w_n`, which shares its memory."""

    def __init__(
        self,
        name: str,
        entries: list[Tensor],
        stack: Stack,
        split: Split,
        library: str | os.PathLike[str] | None,
    ) -> None:
        super().__init__()
        split = _ranks.connect(split, place_of(entries[0]), layer=stack)
        own = own_parts(stack, list_parts(stack), split).values()
        # The two sides each have their own entry for what is one file.
        parts = [replace(part, name=f"{stack.side} {part.name}") for part in own]
        self._stack, self._described = stack, tuple(describe(stack, parts, split))
        weights = _Entries(stack.side, parts)
        require_eager_mode("this layer can be made", "save it with paddle.jit.save")
        # Not the tables: FasterTransformer's own loader gives those a shape that their data lack.
        matrices = (p for p in parts if p.layer is not None and len(set(p.shape)) == 2)
        transposed = {(part.role, part.shape[::-1]) for part in matrices}
        for number, (role, entry) in enumerate(zip(SLOTS[stack.side], entries, strict=True)):
            size, needed = int(np.prod(entry.shape)), weights.sizes[role]
            if size != needed and (needed or size > 1):
                raise ValueError(
                    f"{name}[{number}] ({role}) has the shape {list(entry.shape)}; the arguments "
                    f"need {f'{needed} values' if needed else 'only a [1, 1] placeholder'} there"
                )
            if (role, tuple(entry.shape[-2:])) in transposed:
                raise ValueError(
                    f"{name}[{number}] ({role}) has the shape {list(entry.shape)}; its matrices "
                    f"must be [in, out], which is {list(entry.shape[:-3:-1])}"
                )
            if needed:
                shared = paddle.base.framework.EagerParamBase.from_tensor(entry, trainable=False)
                self.add_parameter(f"w_{number}", shared)
        self._start(weights, library)

    def _records(self) -> list[Record]:
        return list(self._described)
