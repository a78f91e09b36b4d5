"""The classes that the swap gives Paddle's Transformer stacks, and their layers."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import paddle
from paddle import Tensor, nn

from ..engine._core import OverLimitError
from ..engine._description import Record
from ..engine._interruption import from_handler
from ..weights._layer_weights import LayerWeights
from ._describe import describe_layer, describe_stack
from ._fused_layer import FusedLayer
from ._gradients import differentiable_pass, graph_has_gradients, needs_gradient
from ._plain import has_active_dropout, is_from_paddlenlp, plain_copy
from ._sot_fallback import PlainForward, stack_forward
from ._stack_pass import Cache, StackInputs, as_caches, extend_caches, run_pass

# Importing PaddleNLP gives Paddle's `forward` these arguments, after its own.
_EXTRAS = ("output_attentions", "output_hidden_states", "return_dict")


def _wants_dict(
    kind: type[nn.Layer],
    values: Sequence[object],
    keywords: Mapping[str, object],
    names: Sequence[str] = _EXTRAS,
) -> bool:
    """Checks the arguments that PaddleNLP adds to `forward`, and returns its `return_dict`."""
    names = names if is_from_paddlenlp(kind.forward) else ()
    if len(values) > len(names):
        raise TypeError(f"forward got {len(values) - len(names)} arguments too many")
    extras = {**dict(zip(names, values, strict=False)), **keywords}
    for name, value in extras.items():
        if name not in names:
            raise TypeError(f"forward takes no argument {name!r}")
        if value and name != "return_dict":
            raise ValueError(f"{name} is {value!r}, but the op returns only the output and caches")
    return bool(extras.get("return_dict"))


def _result(output: Tensor, caches: Sequence[object] | None, as_dict: bool) -> object:
    if not as_dict:
        return output if caches is None else (output, caches)
    # The class is that of whichever library has replaced Paddle's `forward`.
    kind = nn.TransformerDecoder.forward.__globals__["BaseModelOutputWithPastAndCrossAttentions"]
    return kind(last_hidden_state=output, past_key_values=None if caches is None else list(caches))


class FusedStack(FusedLayer):
    """Mixed into a Paddle class, whose own `forward` runs whenever the op's answer might differ."""

    _plain_class: type[nn.Layer]
    _warned = False

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        """The swap never calls this, but a new stack does when it clones a swapped layer."""
        super().__init__(*arguments, **keywords)
        self._weights = LayerWeights(None)

    @property
    def _plain_forward(self) -> PlainForward:
        return self._weights.cached("plain_forward", lambda: PlainForward(self))

    def _fused_or_plain(self, fused: Callable[[], object], plain: Callable[[], object]) -> object:
        """Calls `fused`, or else `plain` with a warning that gives the reason."""
        if self.training:
            return plain()
        if (reason := self._fallback_reason()) is not None:
            self._warn(reason)
            return plain()
        # A dropout that is left on, as in Monte Carlo dropout, is training too.
        if self._weights.cached("dropout", lambda: has_active_dropout(self)):
            return plain()
        try:
            return fused()
        except (TypeError, ValueError) as error:
            # An input that is over a limit would overwhelm Paddle's layers too.
            if isinstance(error, OverLimitError) or from_handler(error):
                raise
            refusal = error
        try:
            result = plain()
        except Exception:
            raise refusal from None  # The input is bad, and our message says why.
        self._warn(str(refusal))
        return result

    def _graph_weights(self) -> list[Tensor]:
        return [] if self._fallback_reason() else super()._graph_weights()

    def _fallback_reason(self) -> str | None:
        """Brings the description up to date, and says why the op cannot run, if it cannot."""
        try:
            self._sync_weights()
        except (TypeError, ValueError) as error:
            if from_handler(error):
                raise
            return str(error)
        return "paddle.summary or paddle.flops watches its parts" if self._is_summarised() else None

    def _warn(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            name = self._plain_class.__name__
            warnings.warn(f"the {name} runs Paddle's own layers, since {reason}", stacklevel=5)

    def _run(self, inputs: StackInputs, layers: int) -> tuple[Tensor, list[Any]]:
        """Returns the output and the new caches. `_fallback_reason` must have been called."""
        weights, eager = self._weights, paddle.in_dynamic_mode()
        # A later step that waited for a GPU would leave it idle while the host prepares the next.
        may_wait = not (inputs.past and inputs.past[0].shape[2])
        if paddle.is_grad_enabled() if eager else graph_has_gradients():
            unread = ("cross_attn.k_proj", "cross_attn.v_proj") if inputs.static else ()
            parameters = weights.parameters(unread)
            if needs_gradient(inputs, parameters):
                if not eager:
                    raise ValueError("it is in a graph that is being trained")
                stack = weights.cached("plain_copy", lambda: plain_copy(self))
                model = self._synced_model(may_wait)
                output, caches = differentiable_pass(
                    model, layers, inputs, stack, parameters, weights.unwritten_check()
                )
                return output, as_caches(caches)
        model = self._synced_model(may_wait)
        output, caches = run_pass(model, layers, inputs, extend_caches(inputs, model[1][0]))
        return output, as_caches(caches)

    def _decode(
        self, layers: Sequence[nn.Layer], tensors: Sequence[Any], cache: Sequence[Any] | None
    ) -> tuple[Tensor, list[Any] | None]:
        """Runs decoder layers on `tgt`, `memory` and their masks, with a cache for each layer."""
        tgt, memory, tgt_mask, memory_mask = tensors
        if memory is None and is_from_paddlenlp(nn.TransformerDecoder.forward):
            raise ValueError("memory is None, which leaves out the attention to it")
        inputs = StackInputs.of_decoder(layers, tgt, memory, tgt_mask, memory_mask, cache)
        output, grown = self._run(inputs, len(layers))
        if cache is None:
            return output, None
        return output, [(new, old[1]) for new, old in zip(grown, cache, strict=True)]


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
        tensors = tgt, memory, tgt_mask, memory_mask

        def fused() -> object:
            as_dict = _wants_dict(nn.TransformerDecoder, values, keywords)
            return _result(*self._decode(list(self.layers), tensors, cache), as_dict)

        plain = functools.partial(super().forward, *tensors, cache, *values, **keywords)
        return self._fused_or_plain(fused, plain)


class FusedDecoderLayer(FusedStack, nn.TransformerDecoderLayer):
    _plain_class = nn.TransformerDecoderLayer

    def _records(self) -> list[Record]:
        return describe_layer(self, nn.TransformerDecoderLayer)

    @stack_forward
    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        cache: object = None,
        *values: Any,
        **keywords: Any,
    ) -> Any:
        tensors = tgt, memory, tgt_mask, memory_mask

        def fused() -> object:
            _wants_dict(nn.TransformerDecoderLayer, values, keywords, _EXTRAS[:1])
            output, grown = self._decode([self], tensors, None if cache is None else [cache])
            return (output, grown[0]) if grown else output

        plain = functools.partial(super().forward, *tensors, cache, *values, **keywords)
        return self._fused_or_plain(fused, plain)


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
        def fused() -> object:
            as_dict = _wants_dict(nn.TransformerEncoder, values, keywords)
            if is_from_paddlenlp(nn.TransformerEncoder.forward):
                return _result(*self._as_paddlenlp(src, src_mask, cache), as_dict)
            inputs = StackInputs.of_encoder(list(self.layers), src, src_mask, cache)
            output, grown = self._run(inputs, len(self.layers))
            return _result(output, grown or None, as_dict)

        plain = functools.partial(super().forward, src, src_mask, cache, *values, **keywords)
        return self._fused_or_plain(fused, plain)

    def _as_paddlenlp(
        self, src: Tensor, src_mask: Tensor | None, cache: Sequence[Any] | None
    ) -> tuple[Tensor, tuple[object, ...] | None]:
        """PaddleNLP's models set `_use_cache` on the encoder, and pass caches as plain tuples."""
        layers = list(self.layers)
        if cache is None and getattr(self, "_use_cache", False):
            cache = [tuple(layers[0].gen_cache(src))] * len(layers)
        named = None if cache is None else [Cache(*own) for own in cache]
        output, grown = self._run(StackInputs.of_encoder(layers, src, src_mask, named), len(layers))
        if cache is None or not getattr(self, "_use_cache", True):
            return output, None
        both = zip(grown, cache, strict=True)
        return output, tuple(new if isinstance(old, Cache) else tuple(new) for new, old in both)


class FusedEncoderLayer(FusedStack, nn.TransformerEncoderLayer):
    _plain_class = nn.TransformerEncoderLayer

    def _records(self) -> list[Record]:
        return describe_layer(self, nn.TransformerEncoderLayer)

    @stack_forward
    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        cache: object = None,
        *values: Any,
        **keywords: Any,
    ) -> Any:
        def fused() -> object:
            _wants_dict(nn.TransformerEncoderLayer, values, keywords, _EXTRAS[:1])
            caches = None if cache is None else [cache]
            output, grown = self._run(StackInputs.of_encoder([self], src, src_mask, caches), 1)
            return (output, grown[0]) if grown else output

        plain = functools.partial(super().forward, src, src_mask, cache, *values, **keywords)
        return self._fused_or_plain(fused, plain)
