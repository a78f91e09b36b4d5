"""Describes Paddle's Transformer layers as records, and refuses what the op would get wrong."""

from __future__ import annotations

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from paddle import nn

from ..engine import _description
from ..engine._description import Record
from ..families import _transformer
from ..families._transformer import LayerSettings
from ._plain import (
    is_from_paddlenlp,
    require_plain,
)

_ACTIVATIONS = {
    nn.functional.relu: "relu",
    nn.functional.gelu: "gelu",
    nn.functional.silu: "silu",
    nn.functional.swish: "silu",
    nn.ReLU: "relu",
    nn.GELU: "gelu",
    nn.Silu: "silu",
    nn.Swish: "silu",
}

_STACKS = {
    nn.TransformerEncoder: nn.TransformerEncoderLayer,
    nn.TransformerDecoder: nn.TransformerDecoderLayer,
}

_MAX_HEAD_SIZE = 512  # The kernels take no wider head.


def _norm_epsilon(name: str, norm: nn.LayerNorm) -> float:
    if len(norm._normalized_shape) != 1:
        raise ValueError(f"{name} normalises {norm._normalized_shape}; it must take the last axis")
    return norm._epsilon


def _activation(name: str, activation: object) -> str:
    if isinstance(activation, nn.Layer) and type(activation) in _ACTIVATIONS:
        require_plain(f"{name}.activation", activation, type(activation))
    if type(activation) is nn.GELU and activation._approximate in (True, "tanh"):
        return "gelu_tanh"
    key = type(activation) if isinstance(activation, nn.Layer) else activation
    if key not in _ACTIVATIONS:
        found = getattr(key, "__name__", key)
        raise ValueError(f"{name} has the activation {found}; it must be relu, gelu or silu")
    return _ACTIVATIONS[key]


def _part(name: str, layer: nn.Layer, key: str) -> Any:
    try:
        return attrgetter(key)(layer)
    except AttributeError:
        raise TypeError(f"{name} has no {key}") from None


def _check_heads(name: str, attention: nn.MultiHeadAttention) -> None:
    heads, size, width = attention.num_heads, attention.head_dim, attention.out_proj.weight.shape
    if [heads * size] * 2 != list(width):
        raise ValueError(
            f"{name} has {heads} heads of {size}; they must fill its width, {width[1]}"
        )
    if size > _MAX_HEAD_SIZE:
        raise ValueError(f"{name} has heads of {size}; they must be at most {_MAX_HEAD_SIZE} wide")


def _layer_settings(name: str, layer: nn.Layer, decoder: bool) -> LayerSettings:
    attentions = ["self_attn", "cross_attn"] if decoder else ["self_attn"]
    norms = [f"norm{number}" for number in range(1, len(attentions) + 2)]
    linears = [f"{a}.{part}_proj" for a in attentions for part in ("q", "k", "v", "out")]
    linears += ["linear1", "linear2"]
    dropouts = ["dropout", *(f"dropout{number}" for number in range(1, len(norms) + 1))]
    # The parts are looked up by name, since `named_sublayers` lists a shared part only once.
    parts = {}
    for keys, kind in [
        (attentions, nn.MultiHeadAttention),
        (norms, nn.LayerNorm),
        (linears, nn.Linear),
    ]:
        for key in keys:
            parts[key] = _part(name, layer, key)
            require_plain(f"{name}.{key}", parts[key], kind)
    for key in attentions:
        _check_heads(f"{name}.{key}", parts[key])
    # PaddleNLP's forward sets need_weights anew in each call.
    needs_weights = any(parts[key].need_weights for key in attentions)
    if needs_weights and not is_from_paddlenlp(nn.TransformerEncoderLayer.forward):
        raise ValueError(f"{name} has need_weights=True, but attention weights are not computed")
    for key in dropouts:
        part = _part(name, layer, key)
        require_plain(
            f"{name}.{key}", part, nn.Identity if isinstance(part, nn.Identity) else nn.Dropout
        )
        mode = part.mode if isinstance(part, nn.Dropout) and part.p else "upscale_in_train"
        if mode != "upscale_in_train":
            raise ValueError(f"{name}.{key} has the mode {mode!r}; it must be 'upscale_in_train'")

    width, inner = layer.linear1.weight.shape
    return LayerSettings(
        width=width,
        heads=layer.self_attn.num_heads,
        inner=inner,
        activation=_activation(name, layer.activation),
        normalize_before=layer.normalize_before,
        cross_heads=layer.cross_attn.num_heads if decoder else None,
        memory_width=layer.cross_attn.k_proj.weight.shape[0] if decoder else None,
        epsilons=tuple(_norm_epsilon(f"{name}.{key}", parts[key]) for key in norms),
        absent=frozenset(
            f"{key}.{parameter}"
            for key in [*linears, *norms]
            for parameter in ("weight", "bias")
            if getattr(parts[key], parameter) is None
        ),
        joined_qkv=layer.self_attn.q_proj.weight.shape[1] == 3 * width,
    )


def describe_norm(name: str, key: str, norm: nn.LayerNorm, width: int) -> _description.Norm:
    """`name` is the norm's name in messages, and `key` the start of its state keys."""
    require_plain(name, norm, nn.LayerNorm)
    epsilon = _norm_epsilon(name, norm)
    if (found := norm._normalized_shape[0]) != width:
        raise ValueError(f"{name} is {found} wide; it must be as wide as the stack, {width}")
    gain, bias = norm.weight is not None, norm.bias is not None
    return _transformer.layer_norm(key, width, epsilon, gain, bias)


def describe_layers(
    name: str,
    prefix: str,
    layers: Mapping[str, nn.Layer],
    kind: type,
    norm: tuple[str, nn.LayerNorm] | None = None,
) -> list[Record]:
    """Describes a stack of layers of one `kind`, and its final norm, each by its path in the stack.

    `name` is the stack's name in messages, and `prefix` the start of its state keys.
    """
    settings = {}
    for path, layer in layers.items():
        require_plain(f"{name}.{path}", layer, kind)
        decoder = kind is nn.TransformerDecoderLayer
        settings[f"{prefix}{path}."] = _layer_settings(f"{name}.{path}", layer, decoder)
    width = next(iter(settings.values())).width
    final = norm and describe_norm(f"{name}.{norm[0]}", prefix + norm[0], norm[1], width)
    return _transformer.named_stack(settings, final)


def describe_stack(
    stack: nn.Layer,
    kind: type,
    prefix: str = "",
    final_norm: bool = True,
    hooks_run: bool = False,
    name: str | None = None,
) -> list[Record]:
    """Describes a TransformerEncoder or TransformerDecoder whose state keys start with `prefix`.

    `hooks_run` says that the stack itself is still called, so its own hooks are allowed.
    """
    name = name or ("decoder" if kind is nn.TransformerDecoder else "encoder")
    require_plain(name, stack, kind, hooks_run=hooks_run)
    held = stack._sub_layers.get("layers")
    if not isinstance(held, nn.LayerList | nn.Sequential) or not len(held):
        raise TypeError(f"{name}.layers must be a paddle.nn.LayerList with at least one layer")
    container = nn.LayerList if isinstance(held, nn.LayerList) else nn.Sequential
    require_plain(f"{name}.layers", held, container, hooks_run=True)
    layers = {f"layers.{key}": layer for key, layer in held._sub_layers.items()}
    norm = ("norm", stack.norm) if final_norm and stack.norm is not None else None
    return describe_layers(name, prefix, layers, _STACKS[kind], norm)


def describe_layer(layer: nn.Layer, kind: type) -> list[Record]:
    """Describes a TransformerEncoderLayer or TransformerDecoderLayer that is called on its own."""
    decoder = kind is nn.TransformerDecoderLayer
    name = "the decoder layer" if decoder else "the encoder layer"
    require_plain(name, layer, kind, hooks_run=True)
    return _transformer.named_stack({"": _layer_settings(name, layer, decoder)}, None)
