"""A description's model in torch: float16, joined QKV, fused attention and a static cache."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from paddle_fast.engine._description import Array, Fields, Linear, Matrix, Norm, Record


class TorchModel:
    """The model must be pre-norm with ReLU, and every row runs for all the steps."""

    def __init__(
        self, records: list[Record], tensors: Mapping[str, np.ndarray], device: str
    ) -> None:
        self._stored, self._device = tensors, device
        self._made: dict[Any, Any] = {}
        second = [i for i, (kind, _) in enumerate(records) if kind == "stack"][1]
        self._encoder, self._decoder = records[:second], records[second:]

    def _tensor(self, *weights: Matrix | Array) -> Any:
        """Returns the weights joined end to end, with matrices as [out, in]."""

        def values(weight: Matrix | Array) -> np.ndarray:
            stored = self._stored[weight.names[0]]
            if isinstance(weight, Matrix):
                return stored if weight.transposed else stored.T
            return weight.make(stored) if weight.make else stored

        if weights not in self._made:
            joined = np.ascontiguousarray(np.concatenate([values(w) for w in weights]))
            self._made[weights] = torch.tensor(joined, device=self._device).half()
        return self._made[weights]

    def _linear(self, x: Any, *parts: Linear) -> Any:
        biases = [part.bias for part in parts if part.bias]
        weight = self._tensor(*(part.weight for part in parts))
        return functional.linear(x, weight, self._tensor(*biases) if biases else None)

    def _norm(self, x: Any, norm: Norm) -> Any:
        gain, bias = (part and self._tensor(part) for part in (norm.gain, norm.bias))
        if norm.kind == "rms":
            return functional.rms_norm(x, x.shape[-1:], gain, norm.epsilon)
        return functional.layer_norm(x, x.shape[-1:], gain, bias, norm.epsilon)

    def _heads(self, x: Any, f: Fields, *keys: str) -> Any:
        """[len(keys), batch, heads, length, head size]"""
        y = self._linear(x, *(f[key] for key in keys))
        return y.view(*x.shape[:2], len(keys), f["heads"], -1).permute(2, 0, 3, 1, 4)

    def _distance_bias(self, table: Array | None, first: int, last: int) -> Any:
        """Returns the bias between the queries [first, last) and the keys before `last`."""
        if table is not None and (table, first, last) not in self._made:
            values, keys = self._tensor(table), torch.arange(last, device=self._device)
            reach = values.shape[1] // 2
            distance = (keys - keys[first:, None]).clamp(-reach, reach)
            self._made[table, first, last] = values[None, :, distance + reach].contiguous()
        return self._made.get((table, first, last))

    def _stack(self, records: list[Record], ids: Any, step: int, cache: Any, memory: Any) -> Any:
        last = step + ids.shape[1]
        e = next(fields for kind, fields in records if kind == "embedding")
        x = functional.embedding(ids, self._tensor(e["table"])) * e["scale"]
        if e["positions"]:
            x = x + self._tensor(e["positions"])[step:last]
        layer = -1
        for kind, f in records:
            if kind == "feed_forward":
                inner = self._linear(self._norm(x, f["norm_before"]), f["up"]).relu_()
                x = x + self._linear(inner, f["down"])
            elif kind.endswith("attention"):
                normed, bias = self._norm(x, f["norm_before"]), None
                if kind == "cross_attention":  # A sentence's beams are its queries.
                    k, v = memory[layer]
                    (q,) = self._heads(normed.view(len(k), -1, x.shape[-1]), f, "q")
                else:
                    layer += 1
                    qkv = self._heads(normed, f, "q", "k", "v")
                    q, k, v = qkv
                    bias = self._distance_bias(f.get("distance_bias"), step, last)
                    if cache is not None:
                        cache[layer, :, :, :, step:last] = qkv[1:]
                        k, v = cache[layer, :, :, :, :last]
                mixed = functional.scaled_dot_product_attention(q, k, v, bias, scale=f["scale"])
                x = x + self._linear(mixed.transpose(1, 2).reshape(*x.shape[:2], -1), f["out"])
        return self._norm(x, records[0][1]["final_norm"])

    @torch.no_grad()
    def search(self, source: Any, beams: int, steps: int) -> tuple[Any, Any]:
        """The best hypotheses [batch, steps] and their summed log-probabilities."""
        batch, head = len(source), self._decoder[-1][1]
        encoded = self._stack(self._encoder, source, 0, None, None)
        crosses = [f for kind, f in self._decoder if kind == "cross_attention"]
        memory = [self._heads(encoded, f, "k", "v") for f in crosses]
        _, _, heads, _, size = memory[0].shape
        cache = encoded.new_empty(len(memory), 2, batch * beams, heads, steps, size)
        ids = source.new_zeros(batch * beams, steps + 1)
        sums = torch.zeros(batch, beams, device=self._device)
        sums[:, 1:] = -1e9
        first_beam = torch.arange(batch, device=self._device)[:, None] * beams
        for step in range(steps):
            hidden = self._stack(self._decoder, ids[:, step : step + 1], step, cache, memory)
            logits = self._linear(hidden * head["scale"], head["weight"]).view(batch, beams, -1)
            candidates = logits.log_softmax(-1, dtype=torch.float32) + sums[..., None]
            sums, chosen = candidates.view(batch, -1).topk(beams)
            parents = (first_beam + chosen // logits.shape[-1]).view(-1)
            ids = ids[parents]
            ids[:, step + 1] = (chosen % logits.shape[-1]).view(-1)
            cache[..., : step + 1, :] = cache[:, :, parents, :, : step + 1]
        return ids[::beams, 1:], sums[:, 0]
