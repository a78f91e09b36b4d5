"""What Python needs to know about a model's arithmetic, read from the description's text."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from ..base._dtypes import DTYPES
from ._records import read_records


@dataclass(frozen=True)
class ModelFacts:
    """The facts of the last stack, which is the decoder. A split model's are this rank's."""

    split: bool  # Other ranks hold the rest of the model.
    tensor_ranks: int
    cache_heads: tuple[tuple[int, int], ...]  # each self-attention's cached heads and head size
    cache_precision: str
    cross_heads: int  # the heads of all cross-attentions together
    memory_width: int | None  # It is None unless the caller brings an encoder's output.
    has_experts: bool
    bidirectional_prompts: bool  # Such a model also has token types.

    def cache_shapes(self, batch: int, capacity: int) -> list[tuple[int, ...]]:
        """For each self-attention: keys and values, batch, head, position, head size."""
        return [(2, batch, heads, capacity, size) for heads, size in self.cache_heads]

    @property
    def token_bytes(self) -> int:
        """The size of one token's keys and values in all the self-attentions."""
        elements = sum(2 * heads * size for heads, size in self.cache_heads)
        return elements * DTYPES[self.cache_precision].itemsize


@functools.lru_cache(maxsize=256)
def read_facts(description: str) -> ModelFacts:
    try:
        records = read_records(description)
        start = max(i for i, (kind, _) in enumerate(records) if kind == "stack")
        (_, stack), *parts = records[start:]
        cross_heads = sum(int(f["heads"]) for kind, f in parts if kind == "cross_attention")
        alone = all(kind != "stack" for kind, _ in records[:start])
        memory_width = int(stack.get("memory_width", stack["width"]))
        cache_precision = records[0][1].get("cache_precision", "float32")
        if cache_precision not in DTYPES:
            raise ValueError(f"cache_precision is {cache_precision}")
        return ModelFacts(
            split="rank" in stack,
            tensor_ranks=int(stack.get("tensor_ranks", 1)),
            cache_heads=tuple(
                (int(fields.get("cache_heads", fields["heads"])), int(fields["head_size"]))
                for kind, fields in parts
                if kind == "self_attention"
            ),
            cache_precision=cache_precision,
            cross_heads=cross_heads,
            memory_width=memory_width if cross_heads and alone else None,
            has_experts=any(kind == "experts" for kind, _ in parts),
            bidirectional_prompts="bidirectional_prompts" in stack,
        )
    except (KeyError, ValueError) as error:  # An exported folder's description can be edited.
        raise ValueError(f"the model's description is damaged: {error!r}") from None
