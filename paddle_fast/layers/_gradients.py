"""Gradients through a fused stack, by recomputing the pass with Paddle's layers in the backward.

The op has no gradient. So the output and the new cache positions start as zeros that `fusion_link`
makes depend on every input and parameter, and a gradient hook on those zeros does the recomputing.
A PyLayer would be shorter, but `paddle.grad` inside one corrupts the backward pass around it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.jit.dy2static.program_translator import StaticFunction

from ..engine._calls import fusion_link
from ._plain import plain_copy
from ._stack_pass import StackInputs, StaticCache, as_caches, extend_caches, run_pass


def _sources(inputs: StackInputs, parameters: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yields the tensors that need a gradient, possibly with repeats."""
    tensors = [*inputs[:4], *inputs.past, *inputs.static, *parameters]
    return (t for t in tensors if t is not None and not t.stop_gradient and 0 not in t.shape)


def needs_gradient(inputs: StackInputs, parameters: Sequence[Tensor]) -> bool:
    return 0 not in inputs.hidden.shape and next(_sources(inputs, parameters), None) is not None


def _static_function() -> StaticFunction | None:
    """Returns the function of `to_static` that is running further up the call stack, if any."""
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


def _plain_pass(stack: nn.Layer, inputs: StackInputs) -> Sequence[Tensor]:
    """Runs Paddle's layers, and returns the output followed by the caches' tensors."""
    cache: Any = as_caches(inputs.past) or None
    forward: Callable[..., Any] = stack.forward
    single = isinstance(stack, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer)
    if isinstance(stack, nn.TransformerEncoder | nn.TransformerEncoderLayer):
        result = forward(inputs.hidden, inputs.self_mask, cache[0] if cache and single else cache)
    elif cache:
        cache = list(zip(cache, as_caches(inputs.static, StaticCache), strict=True))
        # With caches the memory is not read, but Paddle's forward wants one.
        tensors = inputs.hidden, inputs.hidden, inputs.self_mask, inputs.memory_mask
        output, grown = forward(*tensors, cache[0] if single else cache)
        result = output, [own[0] for own in ([grown] if single else grown)]
    else:
        result = forward(inputs.hidden, inputs.memory, inputs.self_mask, inputs.memory_mask)
    return paddle.utils.flatten(result)


def _gradients(
    stack: nn.Layer,
    inputs: StackInputs,
    sources: Sequence[Tensor],
    given: Tensor,
    filled: Sequence[Tensor],
) -> Tensor:
    """Returns the gradients of `sources`, flattened and concatenated.

    `given` has those of the output and of the new positions of the `filled` caches, in that form.
    """
    # The caller's past may have been overwritten since, but the returned caches start with it.
    values = {
        id(past): cache[:, :, : past.shape[2]].clone()
        for past, cache in zip(inputs.past, filled, strict=True)
        if past.shape[2]
    }

    def value(tensor: Tensor) -> Tensor:
        return values.get(id(tensor), tensor).detach()

    leaves = {id(source): value(source) for source in sources}
    for leaf in leaves.values():
        leaf.stop_gradient = False

    def leaf_of(tensor: Tensor) -> Tensor:
        return leaves.get(id(tensor), value(tensor))

    with paddle.enable_grad():
        output, *caches = _plain_pass(plain_copy(stack, leaf_of), inputs.map(leaf_of))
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
    inputs: StackInputs,
    stack: nn.Layer,
    parameters: Sequence[Tensor],
    unwritten: Callable[[], bool],
) -> tuple[Tensor, list[Tensor]]:
    """This is `run_pass` with gradients, for eager mode. `stack` is a `plain_copy` of the stack.

    `unwritten` says whether the `parameters` that the pass reads still have their values.
    """
    # Paddle's own layers let a caller overwrite the inputs before the backward pass.
    inputs = inputs.map(Tensor.clone, caches=False)
    sources = list({id(tensor): tensor for tensor in _sources(inputs, parameters)}.values())
    count = 1 + len(inputs.past)
    link = fusion_link(sources, count * inputs.hidden.size)
    # Like a norm, hardtanh has no second derivative, so asking for one fails as it does in Paddle.
    zeros = nn.functional.hardtanh(link).astype(inputs.hidden.dtype)
    blank, *blanks = zeros.reshape([count, *inputs.hidden.shape]).unbind()
    caches = extend_caches(inputs, model[1][0], blanks)
    with paddle.no_grad():
        output, _ = run_pass(model, layers, inputs, caches)

    # The hook holds detached caches, since a cycle through autograd would never be freed.
    filled = [cache.detach() for cache in caches]
    # Paddle checks only the link's sources for edits, and a frozen weight is not among them.
    kept = [*filled, *inputs.static, *parameters]
    versions = [tensor.inplace_version for tensor in kept]
    breaks_a_graph = inputs.past and paddle.version.major == "2" and _static_function() is not None

    def backward(given: Tensor) -> Tensor:
        if breaks_a_graph:
            raise RuntimeError(
                "Paddle 2's to_static would lose the gradients of what comes before an accelerated "
                "stack with a cache; pass full_graph=True, or leave out to_static"
            )
        if versions != [tensor.inplace_version for tensor in kept] or not unwritten():
            raise RuntimeError(
                "a cache or a weight of an accelerated stack was written between its call in eval "
                "mode and the backward pass; write it afterwards, or call train() on the stack"
            )
        return _gradients(stack, inputs, sources, given, filled)

    link.register_hook(backward)
    return output + blank, caches
