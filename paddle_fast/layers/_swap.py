"""Switches Paddle's Transformer stacks to the fused op, and back."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import TypeVar, cast

from paddle import nn

from ..engine._library import load_ops_preferring
from ..weights._layer_weights import LayerWeights
from ._describe import HookError, plain_class
from ._fused_stacks import FusedDecoder, FusedEncoder, FusedEncoderLayer, FusedStack

_L = TypeVar("_L", bound=nn.Layer)

_FUSED = {
    nn.TransformerDecoder: FusedDecoder,
    nn.TransformerEncoder: FusedEncoder,
    nn.TransformerEncoderLayer: FusedEncoderLayer,
}
_STACKS = (nn.TransformerDecoder, nn.TransformerEncoder)
_ENCODERS = (nn.TransformerEncoder, nn.TransformerEncoderLayer)


@functools.cache
def _fused_class(plain: type) -> type:
    """Returns the class for a swapped layer. A user's subclass keeps its own methods in it."""
    if plain in _FUSED:
        return _FUSED[plain]
    (fused,) = (fused for kind, fused in _FUSED.items() if issubclass(plain, kind))
    members = {"_plain_class": plain, "__reduce_ex__": _reduce}
    return type(f"Fused{plain.__name__}", (fused, plain), members)


def _new_instance(plain: type) -> FusedStack:
    return object.__new__(_fused_class(plain))


def _reduce(layer: FusedStack, protocol: int) -> tuple[object, ...]:
    """Pickle imports a class by its name, which fails for those that `_fused_class` makes."""
    return _new_instance, (layer._plain_class,), layer.__getstate__()


def _outermost(layer: nn.Layer, kinds: tuple[type, ...]) -> Iterator[nn.Layer]:
    if not isinstance(layer, nn.Layer):
        raise TypeError(f"the model is a {type(layer).__name__}; it must be a paddle.nn.Layer")
    if isinstance(layer, kinds):
        yield layer
    else:
        for child in layer.children():
            yield from _outermost(child, kinds)


def _set_class(layer: nn.Layer, kind: type) -> None:
    object.__setattr__(layer, "__class__", kind)
    # A graph that to_static made of the old forward would go on being run.
    if layer._original_funcs.pop("forward", None):
        vars(layer).pop("forward", None)


def _fused_copy(layer: nn.Layer, precision: str | None, library: str | None) -> FusedStack:
    """Returns a swapped layer that shares the parts of `layer`, which stays as it is."""
    fused = cast(FusedStack, object.__new__(type(layer)))
    hooked = layer._forward_pre_hooks or layer._forward_post_hooks
    for key, value in vars(layer).items():
        # Tables with hooks are shared, so that a hook's handle removes the hook from both layers.
        own = isinstance(value, dict | set) and not (hooked and key.startswith("_forward_"))
        fused.__dict__[key] = copy.copy(value) if own else value
    _set_class(fused, _fused_class(plain_class(layer)))
    fused._weights = LayerWeights(precision)
    with contextlib.suppress(HookError):  # A hook may be removed later, so it is no error.
        fused._sync_weights()
    load_ops_preferring(library)
    return fused


def _switch(layers: list[nn.Layer], precision: str | None, library: str | None) -> None:
    """Swaps all of the layers in place or, if one is refused, none."""
    swapped = [_fused_copy(layer, precision, library) for layer in layers]
    for layer, fused in zip(layers, swapped, strict=True):
        _set_class(layer, type(fused))
        layer._weights = fused._weights


def accelerate(layer: _L) -> _L:
    """Runs a TransformerDecoder or TransformerEncoder as one op whenever it is in eval mode.

    Given a stack, it returns a new layer with the same parameters, `forward`, `gen_cache` and state
    keys. Given a model, it switches every stack within it, and returns that model.
    """
    stacks = list(_outermost(layer, _STACKS))
    if not stacks:
        raise ValueError(
            f"the {type(layer).__name__} holds no paddle.nn.TransformerDecoder or "
            "TransformerEncoder, so there is nothing to accelerate"
        )
    if stacks[0] is layer:
        return cast(_L, _fused_copy(layer, None, None))
    _switch(stacks, None, None)
    return layer


def enable_fast_encoder(self: _L, use_fp16: bool = False, encoder_lib: str | None = None) -> _L:
    """Switches each TransformerEncoder and TransformerEncoderLayer in a layer, and returns it.

    `use_fp16` gives the op float16 copies of the matrices; the parameters stay as they are.
    """
    _switch(list(_outermost(self, _ENCODERS)), "float16" if use_fp16 else None, encoder_lib)
    return self


def disable_fast_encoder(self: _L) -> _L:
    """Undoes `enable_fast_encoder`, and returns the layer."""
    for layer in _outermost(self, _ENCODERS):
        if isinstance(layer, FusedStack):
            _set_class(layer, plain_class(layer))
            del layer._weights
    return self
