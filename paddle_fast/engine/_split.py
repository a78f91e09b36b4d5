"""How a model's layers, heads and vocabulary are divided among ranks."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Split:
    """Each pipeline stage's layers are divided among `tensor` neighbouring ranks.

    The vocabulary is divided among all ranks. The methods return what belongs to `rank`.
    """

    tensor: int = 1
    stages: int = 1
    rank: int = 0
    micro_batch: int = 1  # A pass is not cut into parts of fewer tokens.

    @property
    def world(self) -> int:
        return self.tensor * self.stages

    def groups(self) -> list[range]:
        """Lists the groups that exchange data: all ranks, stages, pipelines and their pairs."""
        world, tensor = range(self.world), self.tensor
        stages = [world[first : first + tensor] for first in world[::tensor]]
        pipelines = [world[first::tensor] for first in range(tensor)]
        pairs = [line[first : first + 2] for line in pipelines for first in range(self.stages - 1)]
        return [group for group in [world, *stages, *pipelines, *pairs] if len(group) > 1]

    def layers(self, count: int) -> range:
        return _portion(count, self.rank // self.tensor, self.stages, "layers", "pipeline stages")

    def heads(self, count: int) -> range:
        if count % self.tensor:
            raise ValueError(
                f"the model has {count} attention heads; the number of tensor-parallel ranks, "
                f"{self.tensor}, must divide that"
            )
        return self.columns(count)

    def columns(self, count: int) -> range:
        index = self.rank % self.tensor
        return _portion(count, index, self.tensor, "inner columns", "tensor-parallel ranks")

    def tokens(self, count: int) -> range:
        return _portion(count, self.rank, self.world, "tokens", "ranks")


WHOLE = Split()


def _portion(count: int, index: int, parts: int, things: str, owners: str) -> range:
    if count < parts:
        raise ValueError(f"the model has {count} {things} to share among {parts} {owners}; too few")
    return range(count * index // parts, count * (index + 1) // parts)
