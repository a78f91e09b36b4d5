"""PaddleNLP's fused decoder, one step at a time."""

from __future__ import annotations

import inspect

import paddle
from paddle import Tensor, nn

from ...base import _checks
from ...base._dtypes import DTYPES
from ...base._names import names_keywords
from ...base._tensors import cast, is_tensor, moved, require_tensor, shape_of, zeros
from ...base._tracing import untranslated
from ...engine._calls import fusion_decoder, fusion_forward
from ...engine._description import Record
from ...engine._requests import ForwardRequest, Plane
from ...weights._layer_weights import LayerWeights
from .._describe import describe_stack
from .._fused_layer import FusedLayer, fused_call


def _writable(name: str, cache: Tensor) -> Tensor:
    """Paddle would hand the op a copy of a strided view, and the step's keys would be lost."""
    require_tensor(name, cache)
    if paddle.in_dynamic_mode() and 0 not in cache.shape and not cache.is_contiguous():
        raise ValueError(
            f"{name} is a strided view, which cannot be written in place; pass a whole tensor, "
            "or a slice along its first axis"
        )
    return cache


@untranslated
def infer_transformer_decoder(
    from_tensor: Tensor,
    memory_tensor: Tensor,
    mem_seq_len: Tensor,
    self_ln_weight: Tensor,
    self_ln_bias: Tensor,
    self_q_weight: Tensor,
    self_q_bias: Tensor,
    self_k_weight: Tensor,
    self_k_bias: Tensor,
    self_v_weight: Tensor,
    self_v_bias: Tensor,
    self_out_weight: Tensor,
    self_out_bias: Tensor,
    cross_ln_weight: Tensor,
    cross_ln_bias: Tensor,
    cross_q_weight: Tensor,
    cross_q_bias: Tensor,
    cross_k_weight: Tensor,
    cross_k_bias: Tensor,
    cross_v_weight: Tensor,
    cross_v_bias: Tensor,
    cross_out_weight: Tensor,
    cross_out_bias: Tensor,
    ffn_ln_weight: Tensor,
    ffn_ln_bias: Tensor,
    ffn_inter_weight: Tensor,
    ffn_inter_bias: Tensor,
    ffn_out_weight: Tensor,
    ffn_out_bias: Tensor,
    old_self_cache_key: Tensor,
    old_self_cache_value: Tensor,
    old_mem_cache: Tensor,
    step: int,
    n_head: int,
    size_per_head: int,
    memory_hidden_dim: int,
    is_fuse_qkv: bool = False,
) -> list[Tensor]:
    """Runs one pre-norm ReLU layer for one position, through the op `fusion_decoder`.

    Returns the output [B, 1, D] and the three caches, which are written in place. With
    `is_fuse_qkv`, `self_q` holds Q, K and V side by side, and `self_k` and `self_v` are not read.
    """
    if is_fuse_qkv:
        self_k_weight = self_v_weight = self_q_weight
        self_k_bias = self_v_bias = self_q_bias
    arguments = dict(locals())
    names = list(inspect.signature(infer_transformer_decoder).parameters)
    # The signature has three inputs, 26 weights and three caches, in the order of the op.
    tensors = [require_tensor(name, arguments[name]) for name in names[:29]]
    caches = [_writable(name, arguments[name]) for name in names[29:32]]
    attributes = {
        "step": _checks.integer("step", step),
        "n_head": _checks.integer("n_head", n_head, 1),
        "size_per_head": _checks.integer("size_per_head", size_per_head, 1),
        "memory_hidden_dim": _checks.integer("memory_hidden_dim", memory_hidden_dim, 1),
        "is_fuse_qkv": bool(is_fuse_qkv),
    }
    return fusion_decoder(tensors[:3], tensors[3:], caches, attributes)


def get_op_cache_config(
    use_batch_major_op_cache: bool, size_per_head: int, is_fp16: bool
) -> tuple[bool, int]:
    """Returns whether the batch-major layout is usable, and the x of keys [B, H, d / x, N, x]."""
    x = 8 if is_fp16 else 4
    usable = use_batch_major_op_cache is True and size_per_head % x == 0
    return (True, x) if usable else (False, 1)


def transfer_param(
    p: Tensor, is_bias: bool = False, dtype: str = "float16", restore_data: bool = False
) -> Tensor:
    """Returns `p` if it has that dtype, or else a new parameter with its values in that dtype."""
    if require_tensor("p", p).dtype == getattr(paddle, _checks.choice("dtype", dtype, DTYPES)):
        return p
    tensor = cast("p", p, dtype).clone()
    return paddle.base.framework.EagerParamBase.from_tensor(tensor, trainable=not p.stop_gradient)


class InferTransformerDecoder(FusedLayer):
    """All layers of a `paddle.nn.TransformerDecoder` for one position, without its final norm.

    It shares the decoder's parameters, never changes them, and adds no state keys.
    """

    @names_keywords
    def __init__(
        self,
        decoder: nn.TransformerDecoder,
        n_head: int,
        size_per_head: int,
        decoder_lib: str | None = None,
        use_fp16_decoder: bool = False,
        use_batch_major_op_cache: bool = False,
    ) -> None:
        super().__init__()
        # The tuple keeps Paddle from registering the decoder as a sublayer.
        self._decoder = (decoder,)
        (_, stack), (_, attention), *_ = self._records()
        actual = attention["heads"], attention["head_size"]
        if (n_head, size_per_head) != actual:
            raise ValueError(
                f"n_head and size_per_head are {n_head} and {size_per_head}; the decoder's are "
                f"{actual[0]} and {actual[1]}"
            )
        self.n_head = n_head
        self.size_per_head = size_per_head
        self.use_batch_major_op_cache = use_batch_major_op_cache
        self._memory_width = stack["memory_width"]
        self._bind_weights(LayerWeights("float16" if use_fp16_decoder else None), decoder_lib)

    def _root(self) -> nn.Layer:
        return self._decoder[0]

    def _records(self) -> list[Record]:
        return describe_stack(self._root(), nn.TransformerDecoder, final_norm=False)

    @fused_call
    def forward(
        self,
        from_tensor: Tensor,
        memory_tensor: Tensor,
        mem_seq_len: Tensor,
        self_cache_key: Tensor,
        self_cache_value: Tensor,
        mem_cache: Tensor,
        step: int | Tensor,
        memory_hidden_dim: int,
        is_fuse_qkv: bool,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns the output [B, 1, D] and the three caches, each with a leading axis of layers.

        The key cache's rank picks the layout. Time-major caches, [L, step, B, D], come back one
        position longer. Batch-major ones and `mem_cache` are written in place. The weights' shapes
        show whether Q, K and V are joined, so `is_fuse_qkv` changes no result.
        """
        layers = len(self._root().layers)
        request = ForwardRequest(
            hidden=require_tensor("from_tensor", from_tensor),
            memory=require_tensor("memory_tensor", memory_tensor),
            memory_lengths=require_tensor("mem_seq_len", mem_seq_len),
            step_tensor=step if is_tensor(step) else None,
            step=None if is_tensor(step) else _checks.integer("step", step),
        )
        if memory_hidden_dim != self._memory_width:
            raise ValueError(
                f"memory_hidden_dim is {memory_hidden_dim}; the decoder's is {self._memory_width}"
            )
        if len(from_tensor.shape) != 3 or from_tensor.shape[1] not in (1, -1):
            raise ValueError(f"from_tensor has the shape {from_tensor.shape}; it must be [B, 1, D]")

        batch_major = len(require_tensor("self_cache_key", self_cache_key).shape) == 6
        for name, cache, rank in [
            ("self_cache_key", self_cache_key, 6 if batch_major else 4),
            ("self_cache_value", self_cache_value, 5 if batch_major else 4),
            ("mem_cache", mem_cache, 5),
        ]:
            shape = require_tensor(name, cache).shape
            if len(shape) != rank or shape[0] not in (layers, -1):
                raise ValueError(
                    f"{name} has the shape {shape}; it needs {rank} axes, the first of them for "
                    f"the {layers} layers"
                )
        # A step that waited for a GPU would leave it idle while the host prepares the next.
        description, weights = self._model(may_wait=not request.step)
        caches = [
            _writable(name, cache)
            if batch_major
            else _one_position_longer(*moved([cache], weights[0]))
            for name, cache in [
                ("self_cache_key", self_cache_key),
                ("self_cache_value", self_cache_value),
            ]
        ]
        caches.append(_writable("mem_cache", mem_cache))

        key_layout, value_layout = ("bhctx", "bhtd") if batch_major else ("tbw", "tbw")
        planes = []
        for i in range(layers):
            planes.append((Plane(0, key_layout, i), Plane(1, value_layout, i)))
            planes.append((Plane(2, "btw", 2 * i), Plane(2, "btw", 2 * i + 1)))
        output, (keys, values, memory) = fusion_forward(
            description, weights, request, caches, planes
        )
        return output, keys, values, memory


def _one_position_longer(cache: Tensor) -> Tensor:
    layers, _, batch, width = shape_of(cache)
    return paddle.concat([cache, zeros([layers, 1, batch, width], cache)], axis=1)
