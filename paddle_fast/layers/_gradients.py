"""Gradients through a fused pass, which Paddle's own layers compute once they are asked for.

The op has none. So the output, and the room in each cache, start as zeros that autograd takes to
depend on every input and parameter. A hook on those zeros runs the pass again with Paddle's layers.
A PyLayer would be shorter, but `paddle.grad` inside one corrupts the backward pass around it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import paddle
from paddle import nn
from paddle.jit.dy2static.program_translator import StaticFunction

from ..engine._calls import Tensor, fusion_link
from ._inspect import plain_class
from ._stack_pass import Pass, StaticCache, lengthened, pairs, run_pass


def replica(layer: nn.Layer, replace: Callable[[Tensor], Tensor] = lambda same: same) -> nn.Layer:
    """Paddle's layers as they are now, in eval mode, with each parameter passed through `replace`.

    Nothing that is later done to `layer` reaches it, but for new values in the parameters.
    """
    copy: Any = object.__new__(plain_class(layer))
    own = vars(copy)
    own.update(vars(layer), training=False, _forward_pre_hooks={}, _forward_post_hooks={})
    for name in ("forward", "_weights", "_use_cache"):
        own.pop(name, None)
    for table, made in [("_parameters", replace), ("_sub_layers", lambda x: replica(x, replace))]:
        own[table] = type(own[table])(
            (key, None if value is None else made(value)) for key, value in own[table].items()
        )
    return copy


def _sources(call: Pass, parameters: Sequence[Tensor]) -> Iterator[Tensor]:
    """The tensors that need a gradient. One may come twice."""
    tensors = [*call[:4], *call.past, *call.static, *parameters]
    return (t for t in tensors if t is not None and not t.stop_gradient and 0 not in t.shape)


def needs_gradient(call: Pass, parameters: Sequence[Tensor]) -> bool:
    return 0 not in call.hidden.shape and next(_sources(call, parameters), None) is not None


def _static_function() -> StaticFunction | None:
    """The function of `to_static` that this call is beneath."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "_perform_call":
            function = frame.f_locals.get("self")
            if isinstance(function, StaticFunction):
                return function
    return None


def graph_has_gradients() -> bool:
    """Whether `to_static` is tracing a graph that it will also run backward."""
    # Paddle 2 traces with gradients off, whatever the caller has set.
    if paddle.framework.in_pir_mode() and not paddle.is_grad_enabled():
        return False
    function = _static_function()
    return function is not None and bool(function._is_train_mode())


def _plain_pass(stack: nn.Layer, call: Pass) -> Sequence[Tensor]:
    """The output and the caches."""
    cache: Any = pairs(call.past) or None
    forward: Callable[..., Any] = stack.forward
    if isinstance(stack, nn.TransformerDecoder):
        if cache:
            cache = list(zip(cache, pairs(call.static, StaticCache), strict=True))
        # With caches the memory is not read, but PaddleNLP's forward wants one.
        memory = call.hidden if cache else call.memory
        result = forward(call.hidden, memory, call.self_mask, call.memory_mask, cache)
        if cache:
            result = result[0], [own[0] for own in result[1]]
    else:
        single = cache and isinstance(stack, nn.TransformerEncoderLayer)
        result = forward(call.hidden, call.self_mask, cache[0] if single else cache)
    return paddle.utils.flatten(result)


def _gradients(
    stack: nn.Layer, call: Pass, sources: Sequence[Tensor], given: Tensor, filled: Sequence[Tensor]
) -> Tensor:
    """From those of the output and the caches' new positions to the sources', each end to end."""
    # The caller's past may have been overwritten since, but the returned caches start with it.
    values = {
        id(past): cache[:, :, : past.shape[2]].clone()
        for past, cache in zip(call.past, filled, strict=True)
        if past.shape[2]
    }

    def value(tensor: Tensor) -> Tensor:
        return values.get(id(tensor), tensor).detach()

    leaves = {id(source): value(source) for source in sources}
    for leaf in leaves.values():
        leaf.stop_gradient = False

    def cut(tensor: Tensor) -> Tensor:
        return leaves.get(id(tensor), value(tensor))

    with paddle.enable_grad():
        output, *caches = _plain_pass(replica(stack, cut), call.map(cut))
        made = [output, *(cache[:, :, -output.shape[1] :] for cache in caches)]
        joined = paddle.concat([tensor.flatten() for tensor in made])
        paddle.autograd.backward([joined], [given.detach().astype(joined.dtype)])
    found = [
        paddle.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves.values()
    ]
    return paddle.concat([gradient.astype("float32").flatten() for gradient in found])


def differentiable_pass(
    model: tuple[str, list[Tensor]],
    layers: int,
    call: Pass,
    stack: nn.Layer,
    parameters: Sequence[Tensor],
    unwritten: Callable[[], bool],
) -> tuple[Tensor, list[Tensor]]:
    """`run_pass` in eager mode. `stack` is a `replica`, and the pass reads its `parameters`.

    `unwritten` says whether those still have their values.
    """
    # Paddle's backward pass does not read these, so a caller is free to overwrite them.
    call = call.map(Tensor.clone, caches=False)
    sources = list({id(tensor): tensor for tensor in _sources(call, parameters)}.values())
    count = 1 + len(call.past)
    link = fusion_link(sources, count * call.hidden.size)
    # Like a norm, hardtanh has no second derivative, so asking for one fails as it does in Paddle.
    zeros = nn.functional.hardtanh(link).astype(call.hidden.dtype)
    blank, *blanks = zeros.reshape([count, *call.hidden.shape]).unbind()
    caches = lengthened(call, model[1][0], blanks)
    with paddle.no_grad():
        output, _ = run_pass(model, layers, call, caches)

    # The hook must not hold what follows the link, or none of it would ever be freed.
    filled = [cache.detach() for cache in caches]
    # Paddle checks only the link's sources for edits, and a frozen weight is not among them.
    kept = [*filled, *call.static, *parameters]
    versions = [tensor.inplace_version for tensor in kept]
    cuts_a_graph = call.past and paddle.version.major == "2" and _static_function() is not None

    def backward(given: Tensor) -> Tensor:
        if cuts_a_graph:
            raise RuntimeError(
                "Paddle 2's to_static would lose the gradients of what comes before an accelerated "
                "stack with a cache; pass full_graph=True, or leave out to_static"
            )
        if versions != [tensor.inplace_version for tensor in kept] or not unwritten():
            raise RuntimeError(
                "a cache or a weight of an accelerated stack was written between its call in eval "
                "mode and the backward pass; write it afterwards, or call train() on the stack"
            )
        return _gradients(stack, call, sources, given, filled)

    link.register_hook(backward)
    return output + blank, caches
