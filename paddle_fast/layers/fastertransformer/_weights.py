"""FasterTransformer's weight classes, which fill the `.w` lists that its layers take."""

from __future__ import annotations

import math
import os
import statistics
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from paddle import Tensor, nn

from ...base import _checks
from ...base._devices import find_place, is_cpu
from ...base._dtypes import DTYPES
from ...base._tensors import cast, is_tensor, to_array, to_tensor
from ...engine import _ranks
from ...formats._ft_files import Files, stored_dtype
from ...formats._ft_layout import ROLES, Part, Stack, list_parts, own_parts, own_values
from ...weights._packing import check_names
from ...weights._writes import in_paddle_memory

# A weight class is not given these sizes. Each is inferred, in this order, from the number of
# values in the tensors of the listed roles.
_INFERRED = {
    "experts": ["router"],
    "inner": ["wi", "wi2", "wo"],
    "head_size": ["q", "k", "v", "qkv", "o", "cross_q", "cross_o"],
    "memory_width": ["cross_k", "cross_v"],
    "buckets": ["positions"],
}


def _infer_sizes(
    stack: Stack, parts_of: Callable[[Stack], list[Part]], counts: Callable[[Part], list[int]]
) -> Stack:
    """Takes the size that most tensors imply, so that a later error names the damaged tensor."""
    for size, roles in _INFERRED.items():
        found = [
            n // part.size for part in parts_of(stack) if part.role in roles for n in counts(part)
        ]
        stack = replace(stack, **{size: max(statistics.multimode(found), default=1) or 1})  # type: ignore[arg-type]
    return stack


def _hugging_face_names(part: Part, gated: bool) -> list[str]:
    if part.role == "qkv":
        return [part.name.replace(".qkv.", f".{one}.") for one in "qkv"]
    name = part.name.replace(".wi.", ".wi_0.").replace(".wi2.", ".wi_1.") if gated else part.name
    return [name.removesuffix("_T")]


def _from_torch(tensor: Any) -> np.ndarray:
    dtype = DTYPES.get(str(tensor.dtype).removeprefix("torch."), np.float32)
    return tensor.detach().cpu().float().numpy().astype(dtype, copy=False)


class _WeightList(nn.Layer):
    _side: ClassVar[str]

    def __init__(
        self,
        config: object,
        tensor_para_size: int,
        pipeline_para_size: int,
        *,
        t5_with_bias: bool = False,
        use_gated_activation: bool = False,
        t5_with_moe: bool = False,
        position_embedding_type: int = 0,
        weight_data_type: type[np.floating],
    ) -> None:
        super().__init__()
        self._split = _ranks.find_split(
            tensor_para_size=tensor_para_size, pipeline_para_size=pipeline_para_size
        )

        def size(name: str, low: int = 1, default: int | None = None) -> int:
            return _checks.integer(f"config.{name}", getattr(config, name, default), low)

        self._stored = _checks.choice(
            "weight_data_type", weight_data_type, [np.float32, np.float16]
        )
        self._with_experts = _checks.switch("t5_with_moe", t5_with_moe)
        self._stack = Stack(
            side=self._side,
            layers=size("num_layers"),
            width=size("d_model"),
            vocabulary=size("vocab_size"),
            heads=size("num_heads", default=1),
            absolute=_checks.switch("position_embedding_type", position_embedding_type),
            with_bias=_checks.switch("t5_with_bias", t5_with_bias),
            gated=_checks.switch("use_gated_activation", use_gated_activation),
            expert_layers=frozenset(),
            adapter_inner=size("adapter_inter_size", 0, 0),
            tied=getattr(
                config, "scale_decoder_outputs", getattr(config, "tie_word_embeddings", True)
            ),
            **dict.fromkeys(_INFERRED, 1),  # type: ignore[arg-type]
        )
        if (epsilon := getattr(config, "layer_norm_epsilon", Stack.epsilon)) != Stack.epsilon:
            raise ValueError(
                f"config.layer_norm_epsilon is {epsilon!r}, but FasterTransformer's layers take "
                f"only {Stack.epsilon}; open the model with paddle_fast.load"
            )
        self.w: list[Tensor] = []

    def _fill(self, parts: list[Part], read: Callable[[Part], np.ndarray]) -> None:
        """Makes `.w` from this rank's share of the parts. An error leaves the old list in place."""
        made: list[np.ndarray] = []
        kept = own_parts(self._stack, parts, self._split)
        for role in ROLES[self._side]:
            own = [part for part in kept if part.role == role]
            if not own:
                made.append(np.zeros((1, 1), made[0].dtype))
                continue
            shape = kept[own[0]].shape
            if role.startswith("qkv"):
                shape = (*shape[:-1], 3, shape[-1] // 3)
            if any(part.experts for part in own):
                shape = (-1,)
            elif own[0].layer is not None:
                shape = (len(own), *shape)
            shares = [own_values(part, read(part), self._split) for part in own]
            made.append(np.concatenate(shares).reshape(shape))
        # Each array is freed once it has been copied.
        place = find_place(None)
        self.w = [in_paddle_memory(to_tensor(made.pop(0), place)) for _ in ROLES[self._side]]

    def load_from_bin(self, ckpt_path: str | os.PathLike[str], model_type: str) -> None:
        """`model_type` "Megatron" means the standard file names, and any other DeepSpeed's."""
        folder, stack = Path(ckpt_path), self._stack
        dtype = stored_dtype(folder, self._stored, stack.width)
        files = Files(folder, dtype, deepspeed=model_type != "Megatron")
        if self._with_experts:
            stack = replace(stack, expert_layers=files.expert_layers(self._side))
        own = ("decoder.", "lm_head.") if self._side == "decoder" else "encoder."
        files.check_names(files.parts(stack), own)
        parts = files.parts(_infer_sizes(stack, files.parts, files.counts))
        files.check_sizes(parts)
        self._fill(parts, lambda p: np.stack([files.read(p, e) for e in range(p.experts or 1)]))

    def load_from_model(self, model: object) -> None:
        """Reads a T5 of Hugging Face's transformers, in the dtype that it has."""
        stack = self._stack
        if stack.with_bias or stack.absolute or stack.adapter_inner or self._with_experts:
            raise ValueError(
                "load_from_model reads no biases, absolute positions, adapters or experts, since "
                "Hugging Face's T5 has none; use load_from_bin"
            )
        state: Mapping[str, Any] = model.state_dict() if hasattr(model, "state_dict") else {}
        if not state or any(map(is_tensor, state.values())):
            raise TypeError(f"model is a {type(model).__name__}; it must be a T5 of transformers")

        def names(part: Part) -> list[str]:
            if part.role == "embedding" and (own := f"{self._side}.embed_tokens.weight") in state:
                return [own]  # A stack's own table may differ from `shared.weight`.
            return _hugging_face_names(part, stack.gated)

        def count(part: Part) -> list[int]:
            return [sum(math.prod(state[name].shape) for name in names(part))]

        def read(part: Part) -> np.ndarray:
            joined = np.concatenate([_from_torch(state[name]) for name in names(part)])
            if joined.size != part.size:
                raise ValueError(
                    f"{names(part)[0]} has {joined.size} values; the config needs {part.size}"
                )
            return joined if part.role in ("embedding", "head") else joined.T

        spare = [name for name in state if not name.startswith(f"{self._side}.block.")]
        check_names(state, [name for part in list_parts(stack) for name in names(part)], spare)
        self._fill(list_parts(_infer_sizes(stack, list_parts, count)), read)

    def _cast(self, dtype: str) -> None:
        """Replaces the entries. A layer that was built from the old entries keeps them."""
        self.w[:] = [in_paddle_memory(cast(f"w[{n}]", old, dtype)) for n, old in enumerate(self.w)]

    def to_float(self) -> None:
        self._cast("float32")

    to_single = to_float

    def to_half(self) -> None:
        self._cast("float16")

    def to_bfloat16(self) -> None:
        self._cast("bfloat16")

    def to_cuda(self) -> None:
        place = find_place(None)
        place = find_place("gpu") if is_cpu(place) else place
        self.w[:] = [to_tensor(to_array(tensor), place) for tensor in self.w]

    def _state_dict_impl(
        self,
        destination: dict[str, Tensor] | None = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        *rest: object,
        **keywords: object,
    ) -> dict[str, Tensor]:
        """Returns the list's entries, under the keys that they have in a layer."""
        state = {} if destination is None else destination
        state.update({f"{structured_name_prefix}w_{n}": tensor for n, tensor in enumerate(self.w)})
        return state


class FTT5EncoderWeight(_WeightList):
    """Loads `.w`, the 31 tensors that `FTT5Encoder` takes."""

    _side = "encoder"


class FTT5DecodingWeight(_WeightList):
    """Loads `.w`, the 39 tensors that `FTT5Decoding` takes."""

    _side = "decoder"
