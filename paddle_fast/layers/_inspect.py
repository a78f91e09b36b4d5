"""Reads the settings of Paddle's own Transformer layers, and refuses those we would get wrong."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import nn

from ..models import _transformer
from ..models._description import Record
from ..models._transformer import LayerSettings

_ACTIVATIONS = {
    nn.functional.relu: "relu",
    nn.functional.gelu: "gelu",
    nn.functional.silu: "silu",
    nn.functional.swish: "silu",
}

_STACKS = {
    nn.TransformerEncoder: nn.TransformerEncoderLayer,
    nn.TransformerDecoder: nn.TransformerDecoderLayer,
}


def _require_plain(name: str, layer: Any, kind: type) -> None:
    """A subclass passes if it overrides none of the base's methods but the constructor."""
    found = type(layer).__name__
    if not isinstance(layer, kind):
        raise TypeError(f"{name} is a {found}; it must be a paddle.nn.{kind.__name__}")
    for method, original in [*vars(kind).items(), ("__call__", kind.__call__)]:
        if callable(original) and method != "__init__":
            own = vars(layer).get(method, getattr(type(layer), method))
            if own is not original:
                raise TypeError(
                    f"{name} is a {found} with its own {method}; paddle_fast reproduces only the "
                    f"arithmetic of paddle.nn.{kind.__name__}"
                )
    if layer._forward_pre_hooks or layer._forward_post_hooks:
        raise ValueError(f"{name} has a forward hook, which the fused op would not run")


def _layer_settings(name: str, layer: Any, decoder: bool) -> LayerSettings:
    attentions = ["self_attn", "cross_attn"] if decoder else ["self_attn"]
    norms = [f"norm{number}" for number in range(1, len(attentions) + 2)]
    linears = [f"{a}.{part}_proj" for a in attentions for part in ("q", "k", "v", "out")]
    linears += ["linear1", "linear2"]
    parts = dict(layer.named_sublayers())
    for keys, kind in [
        (attentions, nn.MultiHeadAttention),
        (norms, nn.LayerNorm),
        (linears, nn.Linear),
    ]:
        for key in keys:
            _require_plain(f"{name}.{key}", parts.get(key), kind)
    if any(parts[key].need_weights for key in attentions):
        raise ValueError(f"{name} has need_weights=True, but attention weights are not computed")
    for key, part in parts.items():
        mode = part.mode if isinstance(part, nn.Dropout) and part.p else "upscale_in_train"
        if mode != "upscale_in_train":
            raise ValueError(f"{name}.{key} has the mode {mode!r}; it must be 'upscale_in_train'")
    if layer.activation not in _ACTIVATIONS:
        activation = getattr(layer.activation, "__name__", layer.activation)
        raise ValueError(f"{name} has the activation {activation}; it must be relu, gelu or silu")

    width, inner = layer.linear1.weight.shape
    return LayerSettings(
        width=width,
        heads=layer.self_attn.num_heads,
        inner=inner,
        activation=_ACTIVATIONS[layer.activation],
        normalize_before=layer.normalize_before,
        cross_heads=layer.cross_attn.num_heads if decoder else None,
        memory_width=layer.cross_attn.k_proj.weight.shape[0] if decoder else None,
        epsilons=tuple(parts[key]._epsilon for key in norms),
        absent=frozenset(
            f"{key}.{parameter}"
            for key in [*linears, *norms]
            for parameter in ("weight", "bias")
            if getattr(parts[key], parameter) is None
        ),
        joined_qkv=layer.self_attn.q_proj.weight.shape[1] == 3 * width,
    )


def describe_stack(
    stack: paddle.nn.Layer, kind: type, prefix: str = "", final_norm: bool = True
) -> list[Record]:
    """The records of a TransformerEncoder or TransformerDecoder whose keys start with `prefix`."""
    decoder = kind is nn.TransformerDecoder
    name = "decoder" if decoder else "encoder"
    _require_plain(name, stack, kind)
    layers = []
    for i, layer in enumerate(stack.layers):
        _require_plain(f"{name}.layers.{i}", layer, _STACKS[kind])
        layers.append(_layer_settings(f"{name}.layers.{i}", layer, decoder))
    norm = None
    if final_norm and stack.norm is not None:
        _require_plain(f"{name}.norm", stack.norm, nn.LayerNorm)
        gain, bias = stack.norm.weight is not None, stack.norm.bias is not None
        width, epsilon = layers[0].width, stack.norm._epsilon
        norm = _transformer.layer_norm(f"{prefix}norm", width, epsilon, gain, bias)
    return _transformer.stack(prefix, layers, norm)
