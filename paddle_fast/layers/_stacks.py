"""Paddle's TransformerDecoder, TransformerEncoder and its layer, each as one op call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import nn

from .._tensors import require_tensor, shape_of, zeros
from ..models._description import Record
from ..ops._calls import Plane, Tensor, fusion_forward
from ..ops._tracing import untranslated
from ._fused import FusedLayer
from ._growing_cache import filled_part, with_room
from ._inspect import describe_encoder_layer, describe_stack

Cache = nn.MultiHeadAttention.Cache
StaticCache = nn.MultiHeadAttention.StaticCache


def _additive(name: str, mask: Tensor | None) -> Tensor | None:
    """As Paddle reads a mask: a boolean or integer one keeps the positions that hold 1."""
    if mask is None:
        return None
    added = require_tensor(name, mask).astype("float32")
    return added if paddle.is_floating_point(mask) else (added - 1.0) * 1e9


def _refuse(extras: dict[str, Any]) -> None:
    """Importing PaddleNLP gives Paddle's `forward` more keywords, which its models always pass."""
    for name, value in extras.items():
        if name not in ("output_attentions", "output_hidden_states", "return_dict"):
            raise TypeError(f"forward takes no argument {name!r}")
        if value:
            raise ValueError(f"{name} is {value!r}, but the op returns only the output and caches")


def _sequences(name: str, value: Tensor) -> Tensor:
    if len(require_tensor(name, value).shape) != 3:
        raise ValueError(f"{name} has the shape {value.shape}; it must be [batch, length, width]")
    return value


def _for_each_row(shared: Tensor, hidden: Tensor) -> Tensor:
    """Paddle lets a whole batch attend to one memory."""
    if shared.shape[0] != 1 or hidden.shape[0] == 1:
        return shared
    return paddle.tile(shared, [shape_of(hidden)[0], *[1] * (len(shared.shape) - 1)])


def _tensors_of(caches: Sequence[Any], kind: type, attentions: Sequence[nn.Layer]) -> list[Tensor]:
    """Keys, then values, of each layer."""
    if len(caches) != len(attentions):
        raise ValueError(
            f"cache has {len(caches)} entries; it needs one for each of {len(attentions)} layers, "
            "as gen_cache makes it without do_zip"
        )
    tensors: list[Tensor] = []
    for i, (cache, attention) in enumerate(zip(caches, attentions, strict=True)):
        if not isinstance(cache, kind):
            raise TypeError(
                f"cache[{i}] holds a {type(cache).__name__} where gen_cache puts a "
                f"MultiHeadAttention.{kind.__name__}"
            )
        for tensor in cache:  # type: ignore[attr-defined]
            tensors.append(require_tensor(f"an entry of cache[{i}]", tensor))
            shape, first = tensor.shape, tensors[0].shape
            batch, length = (first[0], first[2]) if len(first) == 4 else ("batch", "length")
            wanted = [batch, attention.num_heads, length, attention.head_dim]
            if len(shape) != 4 or any(
                a != b and -1 not in (a, b) for a, b in zip(shape, wanted, strict=True)
            ):
                raise ValueError(
                    f"cache[{i}] holds a tensor of the shape {list(shape)}; it must be {wanted}"
                )
    return tensors


def _without_copy(cache: Tensor) -> tuple[Tensor, str]:
    """A memory's keys or values [B, H, S, d], and their layout.

    `gen_cache` gives transposed views, which Paddle would copy for the op at every step, at several
    times the cost of the step itself.
    """
    if paddle.in_dynamic_mode() and not cache.is_contiguous():
        return cache.transpose([0, 2, 1, 3]).flatten(2), "btw"
    return cache, "bhtd"


def _pairs(tensors: Sequence[Tensor]) -> list[Any]:
    return [Cache(*tensors[i : i + 2]) for i in range(0, len(tensors), 2)]


class _NoGradient(paddle.autograd.PyLayer):
    """Without it, `backward` would silently leave out all that comes before the op."""

    @staticmethod
    def forward(context: Any, output: Tensor, *sources: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        raise RuntimeError("an accelerated layer has no gradient in eval mode; call train() on it")


class FusedStack(FusedLayer):
    """Mixed into a Paddle class, whose own `forward` runs in training mode."""

    _plain_class: type

    def _trains(self) -> bool:
        """Also when only a dropout does, as in Monte Carlo dropout."""
        if self.training:
            return True
        self._weights.follow(self, self._records)
        return self._weights.drops_out

    def _pass(
        self,
        inputs: dict[str, Tensor | None],
        written: Sequence[Tensor] = (),
        planes: Sequence[tuple[Plane, Plane]] = (),
        read: Sequence[Tensor] = (),
        step: int | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        """Comes after `_trains`, which has brought the description up to date."""
        weights = self._weights.tensors()
        output, caches = fusion_forward(
            self._weights.description, weights, inputs, {"step": step}, written, planes, read
        )
        if paddle.in_dynamic_mode() and paddle.is_grad_enabled():
            given = [tensor for tensor in [*inputs.values(), *read, *weights] if tensor is not None]
            source = next((tensor for tensor in given if not tensor.stop_gradient), None)
            if source is not None:
                output = _NoGradient.apply(output, source)
        return output, caches

    def _step(
        self,
        inputs: dict[str, Tensor | None],
        past: list[Tensor],
        memory: Sequence[Tensor] = (),
    ) -> tuple[Tensor, list[Any]]:
        """A pass after the cached positions. `past` and `memory` come from `_tensors_of`."""
        hidden: Tensor = inputs["hidden"]
        if past[0].shape[0] != hidden.shape[0] and -1 not in (past[0].shape[0], hidden.shape[0]):
            raise ValueError(
                f"the cache has {past[0].shape[0]} rows and the input {hidden.shape[0]}; they must "
                "be equal"
            )
        read, layouts = zip(*map(_without_copy, memory), strict=True) if memory else ((), ())
        each = [Plane(i, layout) for i, layout in enumerate([*["bhtd"] * len(past), *layouts])]
        planes = []
        for i in range(0, len(past), 2):
            for first in (i, len(past) + i) if memory else (i,):
                planes.append((each[first], each[first + 1]))
        step = past[0].shape[2] if paddle.in_dynamic_mode() else None
        output, buffers = self._pass(inputs, with_room(past, hidden), planes, read, step)
        if step is not None:
            buffers = [filled_part(buffer, step + hidden.shape[1]) for buffer in buffers]
        return output, _pairs(buffers)


class FusedDecoder(FusedStack, nn.TransformerDecoder):
    _plain_class = nn.TransformerDecoder

    def _records(self) -> list[Record]:
        return describe_stack(self, nn.TransformerDecoder, hooks_run=True)

    @untranslated
    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        cache: Sequence[Any] | None = None,
        **extras: Any,
    ) -> Any:
        if self._trains():
            return super().forward(tgt, memory, tgt_mask, memory_mask, cache, **extras)
        _refuse(extras)
        inputs = {
            "hidden": _sequences("tgt", tgt),
            "self_mask": _additive("tgt_mask", tgt_mask),
            "memory_mask": _additive("memory_mask", memory_mask),
        }
        if cache is None:
            memory = _for_each_row(_sequences("memory", memory), tgt)
            return self._whole({**inputs, "memory": memory}, tgt, memory)
        layers = [layer._sub_layers for layer in self.layers]
        past = _tensors_of([own[0] for own in cache], Cache, [p["self_attn"] for p in layers])
        statics = [own[1] for own in cache]
        seen = _tensors_of(statics, StaticCache, [parts["cross_attn"] for parts in layers])
        output, grown = self._step(inputs, past, [_for_each_row(one, tgt) for one in seen])
        return output, list(zip(grown, statics, strict=True))

    def _whole(self, inputs: dict[str, Tensor | None], tgt: Tensor, memory: Tensor) -> Tensor:
        """The op needs caches for a memory, so it gets some to throw away."""
        count = 2 * len(self.layers)
        batch, length, width = shape_of(tgt)
        scratch = [zeros([count, batch, n, width], tgt) for n in (length, shape_of(memory)[1])]
        planes = [
            (Plane(which, "btw", i), Plane(which, "btw", i + 1))
            for i in range(0, count, 2)
            for which in (0, 1)
        ]
        return self._pass(inputs, scratch, planes)[0]


class FusedEncoder(FusedStack, nn.TransformerEncoder):
    _plain_class = nn.TransformerEncoder

    def _records(self) -> list[Record]:
        return describe_stack(self, nn.TransformerEncoder, hooks_run=True)

    @untranslated
    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        cache: Sequence[Any] | None = None,
        **extras: Any,
    ) -> Any:
        if self._trains():
            return super().forward(src, src_mask, cache, **extras)
        _refuse(extras)
        inputs = {"hidden": _sequences("src", src), "self_mask": _additive("src_mask", src_mask)}
        if cache is None:
            return self._pass(inputs)[0]
        attentions = [layer.self_attn for layer in self.layers]
        return self._step(inputs, _tensors_of(cache, Cache, attentions))


class FusedEncoderLayer(FusedStack, nn.TransformerEncoderLayer):
    _plain_class = nn.TransformerEncoderLayer

    def _records(self) -> list[Record]:
        return describe_encoder_layer(self)

    @untranslated
    def forward(
        self, src: Tensor, src_mask: Tensor | None = None, cache: Any = None, **extras: Any
    ) -> Any:
        if self._trains():
            return super().forward(src, src_mask, cache, **extras)
        _refuse(extras)
        inputs = {"hidden": _sequences("src", src), "self_mask": _additive("src_mask", src_mask)}
        if cache is None:
            return self._pass(inputs)[0]
        output, (grown,) = self._step(inputs, _tensors_of([cache], Cache, [self.self_attn]))
        return output, grown
