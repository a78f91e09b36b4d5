"""Paddle's TransformerDecoder, TransformerEncoder and its layer: one op where it can be."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import paddle
from paddle import nn

from ..engine._calls import Tensor
from ..engine._description import Record
from ._fused import FusedLayer
from ._gradients import differentiable_pass, graph_has_gradients, needs_gradient, replica
from ._inspect import describe_encoder_layer, describe_stack, is_paddlenlps
from ._stack_pass import Cache, Pass, decoder_pass, encoder_pass, lengthened, pairs, run_pass
from ._translator import Unswapped, stack_forward
from ._weights import LayerWeights

# Importing PaddleNLP gives Paddle's `forward` these arguments, after its own.
_EXTRAS = ("output_attentions", "output_hidden_states", "return_dict")


def _wants_dict(
    kind: Any, values: Sequence[Any], keywords: Mapping[str, Any], names: Sequence[str] = _EXTRAS
) -> bool:
    """Reads the arguments that Paddle's own `forward` lacks."""
    names = names if is_paddlenlps(kind.forward) else ()
    if len(values) > len(names):
        raise TypeError(f"forward got {len(values) - len(names)} arguments too many")
    extras = {**dict(zip(names, values, strict=False)), **keywords}
    for name, value in extras.items():
        if name not in names:
            raise TypeError(f"forward takes no argument {name!r}")
        if value and name != "return_dict":
            raise ValueError(f"{name} is {value!r}, but the op returns only the output and caches")
    return bool(extras.get("return_dict"))


def _result(output: Tensor, caches: Sequence[Any] | None, as_dict: bool) -> Any:
    if not as_dict:
        return output if caches is None else (output, caches)
    from paddlenlp.transformers.model_outputs import BaseModelOutputWithPastAndCrossAttentions

    kept = None if caches is None else list(caches)
    return BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=output, past_key_values=kept)


class FusedStack(FusedLayer):
    """Mixed into a Paddle class, whose own `forward` runs whenever the op's answer might differ."""

    _plain_class: Any
    _warned = False

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        """A stack makes its further layers from the class of the first."""
        super().__init__(*arguments, **keywords)
        self._weights = LayerWeights(None)

    @property
    def _unswapped(self) -> Unswapped:
        return self._weights.remembered("unswapped", lambda: Unswapped(self))

    def _either(self, fused: Callable[[], Any], plain: Callable[[], Any]) -> Any:
        if self.training:
            return plain()
        obstacle = self._obstacle()
        if obstacle is not None:
            self._warn(obstacle)
        # A dropout that is left on, as in Monte Carlo dropout, is training too.
        if obstacle is not None or self._weights.drops_out:
            return plain()
        try:
            return fused()
        except (TypeError, ValueError) as error:
            if "the limit is" in str(error):  # Paddle would run out of time or memory over it.
                raise
            refusal = error
        try:
            result = plain()
        except Exception:
            raise refusal from None  # The input is bad, and our message says why.
        self._warn(str(refusal))
        return result

    def _graph_weights(self) -> list[Tensor]:
        return [] if self._obstacle() else super()._graph_weights()

    def _obstacle(self) -> str | None:
        try:
            self._weights.follow(self, self._records)
        except (TypeError, ValueError) as error:
            return str(error)
        return "paddle.summary or paddle.flops watches its parts" if self._weights.watched else None

    def _warn(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            name = self._plain_class.__name__
            warnings.warn(f"the {name} runs Paddle's own layers, since {reason}", stacklevel=5)

    def _run(self, call: Pass, layers: int) -> tuple[Tensor, list[Any]]:
        """Comes after `_obstacle`, which has brought the description up to date."""
        weights, eager = self._weights, paddle.in_dynamic_mode()
        if paddle.is_grad_enabled() if eager else graph_has_gradients():
            unread = ("cross_attn.k_proj", "cross_attn.v_proj") if call.static else ()
            parameters = weights.parameters(unread)
            if needs_gradient(call, parameters):
                if not eager:
                    raise ValueError("it is in a graph that is being trained")
                stack = weights.remembered("replica", lambda: replica(self))
                model = self._model_as_described()
                unwritten = weights.until_written()
                output, caches = differentiable_pass(
                    model, layers, call, stack, parameters, unwritten
                )
                return output, pairs(caches)
        model = self._model_as_described()
        output, caches = run_pass(model, layers, call, lengthened(call, model[1][0]))
        return output, pairs(caches)


class FusedDecoder(FusedStack, nn.TransformerDecoder):
    _plain_class = nn.TransformerDecoder

    def _records(self) -> list[Record]:
        return describe_stack(self, nn.TransformerDecoder, hooks_run=True)

    @stack_forward
    def forward(
        self,
        tgt: Tensor,
        memory: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        cache: Sequence[Any] | None = None,
        *values: Any,
        **keywords: Any,
    ) -> Any:
        arguments = tgt, memory, tgt_mask, memory_mask, cache

        def fused() -> Any:
            as_dict = _wants_dict(nn.TransformerDecoder, values, keywords)
            if memory is None and is_paddlenlps(nn.TransformerDecoder.forward):
                raise ValueError("memory is None, which leaves out the attention to it")
            layers = list(self.layers)
            output, grown = self._run(decoder_pass(layers, *arguments), len(layers))
            if cache is None:
                return _result(output, None, as_dict)
            return _result(output, [(a, b[1]) for a, b in zip(grown, cache, strict=True)], as_dict)

        plain = functools.partial(super().forward, *arguments, *values, **keywords)
        return self._either(fused, plain)


class FusedEncoder(FusedStack, nn.TransformerEncoder):
    _plain_class = nn.TransformerEncoder

    def _records(self) -> list[Record]:
        return describe_stack(self, nn.TransformerEncoder, hooks_run=True)

    @stack_forward
    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        cache: Sequence[Any] | None = None,
        *values: Any,
        **keywords: Any,
    ) -> Any:
        def fused() -> Any:
            as_dict = _wants_dict(nn.TransformerEncoder, values, keywords)
            if is_paddlenlps(nn.TransformerEncoder.forward):
                return _result(*self._as_paddlenlp(src, src_mask, cache), as_dict)
            layers = list(self.layers)
            output, grown = self._run(encoder_pass(layers, src, src_mask, cache), len(layers))
            return _result(output, grown or None, as_dict)

        plain = functools.partial(super().forward, src, src_mask, cache, *values, **keywords)
        return self._either(fused, plain)

    def _as_paddlenlp(
        self, src: Tensor, src_mask: Tensor | None, cache: Sequence[Any] | None
    ) -> tuple[Tensor, tuple[Any, ...] | None]:
        """Its models set `_use_cache`, and pass caches as plain tuples."""
        layers = list(self.layers)
        if cache is None and getattr(self, "_use_cache", False):
            cache = [tuple(layers[0].gen_cache(src))] * len(layers)
        named = None if cache is None else [Cache(*own) for own in cache]
        output, grown = self._run(encoder_pass(layers, src, src_mask, named), len(layers))
        if cache is None or not getattr(self, "_use_cache", True):
            return output, None
        both = zip(grown, cache, strict=True)
        return output, tuple(new if isinstance(old, Cache) else tuple(new) for new, old in both)


class FusedEncoderLayer(FusedStack, nn.TransformerEncoderLayer):
    _plain_class = nn.TransformerEncoderLayer

    def _records(self) -> list[Record]:
        return describe_encoder_layer(self)

    @stack_forward
    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        cache: Any = None,
        *values: Any,
        **keywords: Any,
    ) -> Any:
        def fused() -> Any:
            _wants_dict(nn.TransformerEncoderLayer, values, keywords, _EXTRAS[:1])
            caches = None if cache is None else [cache]
            output, grown = self._run(encoder_pass([self], src, src_mask, caches), 1)
            return (output, grown[0]) if grown else output

        plain = functools.partial(super().forward, src, src_mask, cache, *values, **keywords)
        return self._either(fused, plain)
