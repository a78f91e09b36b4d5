"""A layer whose parameters are the entries of a FasterTransformer `.w` list."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ...base import _checks
from ...base._devices import find_place, place_of
from ...base._dtypes import DTYPES
from ...base._tensors import dtype_name, require_eager_mode, require_tensor, to_array, to_tensor
from ...engine import _ranks
from ...engine._description import Record, Weight
from ...families._ft_t5 import ACTIVATIONS, describe
from ...families._t5 import check_buckets
from ...formats._ft_layout import ROLES, Part, PartArrays, Stack, list_parts, own_parts
from ...weights._layer_weights import LayerWeights
from ...weights._sharding import SlicedArrays, whole_name
from ...weights._writes import in_paddle_memory
from .._fused_layer import FusedLayer


def _read_stack(side: str, given: Mapping[str, Any]) -> Stack:
    """Checks a constructor's arguments, which are `given` under FasterTransformer's names."""

    def integer(name: str, low: int = 1, high: int | None = None) -> int:
        return _checks.integer(name, given[name], low, high)

    def switch(name: str) -> bool:
        return _checks.switch(name, given[name])

    activation_type = _checks.choice("activation_type", given["activation_type"], ACTIVATIONS)
    activation, gated = ACTIVATIONS[activation_type]
    layers = integer("num_layer")
    expert_layers = _checks.token_ids("moe_layer_index", given["moe_layer_index"], layers)
    if expert_layers and gated:
        raise ValueError(f"activation_type is {activation_type!r}, but experts cannot be gated")
    experts = integer("num_expert", 1 if expert_layers else 0)
    stack = Stack(
        side=side,
        layers=layers,
        width=integer("d_model"),
        vocabulary=integer("vocab_size"),
        heads=integer("head_num"),
        head_size=integer("head_size"),
        inner=integer("inter_size"),
        memory_width=integer("mem_d_model"),
        buckets=integer("num_bucket"),
        absolute=switch("position_embedding_type"),
        with_bias=switch("t5_with_bias"),
        gated=gated,
        experts=experts,
        expert_layers=frozenset(expert_layers),
        adapter_inner=integer("adapter_inter_size", 0),
        activation=activation,
        max_distance=integer("max_distance", 0),
        q_scaling=_checks.positive("q_scaling", given["q_scaling"]),
        chosen_experts=integer("moe_k", 1, experts) if expert_layers else integer("moe_k", 0),
        adapter_position=_checks.choice(
            "adapter_norm_position", given["adapter_norm_position"], ["pre", "post"]
        ),
        tied=switch("tie_word_embeddings"),
    )
    if not stack.absolute:
        check_buckets("num_bucket", stack.buckets, stack.max_distance)
    return stack


def _read_entries(name: str, side: str, given: object) -> list[Tensor]:
    """Checks a `.w` list. Its tensors are used as they are, and its arrays are copied."""
    if len(entries := _checks.sequence(name, given)) != len(ROLES[side]):
        raise ValueError(
            f"{name} has {len(entries)} entries; it needs {len(ROLES[side])}, as a weight class's "
            ".w has once it is loaded"
        )
    for number, entry in enumerate(entries):
        if isinstance(entry, np.ndarray):
            entries[number] = in_paddle_memory(to_tensor(entry.copy(), find_place(None)))
        dtype = require_tensor(f"{name}[{number}]", entries[number]).dtype
        if dtype not in [getattr(paddle, one) for one in DTYPES]:
            raise ValueError(f"{name}[{number}] is {dtype}; it must be {' or '.join(DTYPES)}")
    return entries


class _ListWeights(LayerWeights):
    """The weights of a `.w` list, in which each described tensor is a range of one entry."""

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

    def __reduce__(self) -> tuple[object, ...]:
        return _ListWeights, (self._side, self._parts)

    def _find(self, root: paddle.nn.Layer, name: str) -> Tensor:
        role = self._by_name.places[whole_name(name)][0].role
        self._by_role[role] = root._parameters[f"w_{ROLES[self._side].index(role)}"]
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

    def __init__(self, side: str, name: str, arguments: Mapping[str, Any]) -> None:
        """`arguments` has those of the subclass's constructor, of which `name` is the list."""
        super().__init__()
        sizes = {key: arguments[key] for key in ("tensor_para_size", "pipeline_para_size")}
        split = _ranks.find_split(**sizes)
        entries = _read_entries(name, side, arguments[name])
        if side == "encoder":  # Its constructor lacks three of the decoder's arguments.
            width = _checks.integer("d_model", arguments["d_model"], 1)
            words = int(np.prod(entries[ROLES[side].index("embedding")].shape)) // width or 1
            implied = {"mem_d_model": width, "vocab_size": words, "tie_word_embeddings": False}
            arguments = {**arguments, **implied}
        stack = _read_stack(side, arguments)
        split = _ranks.connect(split, place_of(entries[0]), layer=stack)
        own = own_parts(stack, list_parts(stack), split).values()
        # Both sides have an entry for the shared embedding, and FTT5 needs their names to differ.
        parts = [replace(part, name=f"{side} {part.name}") for part in own]
        self._is_split = split.world > 1
        self._stack, self._described = stack, tuple(describe(stack, parts, split))
        weights = _ListWeights(side, parts)
        require_eager_mode("this layer can be made", "save it with paddle.jit.save")
        # Embedding tables are left out: FasterTransformer's own loader gives them the wrong shape.
        matrices = (p for p in parts if p.layer is not None and len(set(p.shape)) == 2)
        transposed = {(part.role, part.shape[::-1]) for part in matrices}
        for number, (role, entry) in enumerate(zip(ROLES[side], entries, strict=True)):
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
        self._bind_weights(weights, arguments["lib_path"])

    def _records(self) -> list[Record]:
        return list(self._described)
