"""Fits an adapter to a base model's names and layout, and presents the merged tensors."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

import numpy as np

from ..base._config import Config
from ..base._lazy import LazyArrays
from ..weights._derived import fused_columns
from ..weights._lora import Update, merged
from ._adapter import Adapter
from ._weight_files import Stored

_HEAD = "lm_head.weight"
_WORDS = re.compile(r"(.*\.)?(shared|embed_tokens|wte|word_embeddings)\.weight")
# Every library stores these matrices alike, with their inputs first: tables, GPT-2's Conv1D, and
# the fused layers of Paddle's libraries.
_INPUTS_FIRST = re.compile(
    r"(.*\.)?(shared|embed_\w+|\w+_embeddings|wte|wpe|relative_attention_bias"
    r"|c_attn|c_proj|c_fc|qkv_proj|up_gate_proj|gate_up_fused_proj)\.weight"
)
_FUSED = re.compile(r"(.*\.)(qkv|up_gate|gate_up_fused)_proj\.weight")


def _unfused(config: Config, name: str, update: Update) -> Iterator[tuple[str, Update]]:
    """Cuts the update of a fused layer of Paddle's libraries into those of its parts."""
    match = _FUSED.fullmatch(name)
    assert match
    runs, shares = 1, {"gate": 1, "up": 1}
    if match[2] == "qkv":  # The columns have a run for each head of the keys.
        heads = config.size("num_attention_heads")
        runs = config.divisor("num_key_value_heads", "num_attention_heads", heads, heads)
        shares = {"q": heads // runs, "k": 1, "v": 1}
    outputs, blocks = update.up.shape[1], runs * sum(shares.values())
    if outputs % blocks:
        raise ValueError(f"{update.name} has {outputs} outputs; it needs a multiple of {blocks}")
    parts = {part: outputs // blocks * runs * share for part, share in shares.items()}
    for part, own in fused_columns(parts, runs).items():
        yield f"{match[1]}{part}_proj.weight", update._replace(up=update.up[:, own])


def _tied_names(config: Config, stored: Collection[str]) -> tuple[str, list[str]]:
    """Returns the name of the stored word table, and the other names that may stand for it."""
    # Where the stacks share no table, the head is tied to the decoder's.
    tables = sorted(filter(_WORDS.fullmatch, stored), key=lambda n: ("shared" not in n, n))
    head = next((name for name in stored if name.endswith(_HEAD)), _HEAD)
    table = tables[0] if tables else head
    root = table.removesuffix("shared.weight")
    stacks = ("encoder", "decoder") if root != table else ()
    others = [f"{root}{stack}.embed_tokens.weight" for stack in stacks]
    return table, others + [head] * config.flag("tie_word_embeddings", head not in stored)


class _Merged(LazyArrays):
    """A change to one of several tied weights unties it, as in the model that was trained."""

    def __init__(self, adapter: Adapter, config: Config, base: Stored) -> None:
        self._adapter, self._base = adapter, base
        self._table, self._tied = _tied_names(config, base.tensors)
        # What comes before a name depends on the library, and on the class that was saved.
        kind = re.escape(config.get("model_type"))
        self._root = re.compile(rf"^((model|transformer|language_model|{kind})\.)+")
        self._known = {self._root.sub("", name): name for name in [*self._tied, *base.tensors]}
        self._saved = {self._place(n, f"the adapter's {n}"): n for n in adapter.saved}
        self._updates = {
            self._place(name, update.name): update
            for whole in adapter.updates.items()
            for name, update in (_unfused(config, *whole) if self._is_cut(whole[0]) else [whole])
        }
        # PEFT trains a copy of each of these modules. Any other saved table is the tied one itself.
        copied = adapter.settings.get("modules_to_save", [])
        module = self._saved.get(self._table, "").removesuffix(".weight")
        is_copied = module.endswith(tuple(copied))
        self._table_is_saved = self._table in self._saved and not is_copied
        touched, unties = [*self._saved, *self._updates], is_copied or self._table in self._updates
        if self._table in self._tied and self._table in touched:
            raise ValueError(
                f"the adapter changes {self._table}, and the base model stores no embedding apart "
                "from it; save the base model again with its embedding"
            )
        names = dict.fromkeys([*base.tensors, *touched, *(self._tied if unties else [])])
        super().__init__(names, self._merged)
        for name in filter(_WORDS.fullmatch, self._saved):  # Training may have added tokens.
            if (rows := len(self._replacement(name))) > len(base.tensors[self._source(name)]):
                config.values["vocab_size"] = rows

    def _source(self, name: str) -> str:
        return name if name in self._base.tensors else self._table

    def _is_cut(self, name: str) -> bool:
        return bool(_FUSED.fullmatch(name)) and self._root.sub("", name) not in self._known

    def _place(self, name: str, subject: str) -> str:
        if (rest := self._root.sub("", name)) not in self._known:
            raise ValueError(
                f"{subject} has no place: the base model has no weight {name}; the adapter must be "
                "one of this model, with the same names"
            )
        return self._known[rest]

    def _replacement(self, name: str) -> np.ndarray:
        saved = self._adapter.saved[self._saved[name]]
        if saved.ndim != 2 or self._adapter.paddle_layout == self._base.paddle_layout:
            return saved
        if name.endswith(_HEAD):  # Paddle's libraries store a head either way round.
            return saved if saved.shape == self._original(name).shape else saved.T
        return saved if _INPUTS_FIRST.fullmatch(name) else saved.T

    def _original(self, name: str) -> np.ndarray:
        tensors = self._base.tensors
        own = tensors[self._source(name)]
        follows = name in self._tied and self._table_is_saved
        if follows and (name not in tensors or np.array_equal(own, tensors[self._table])):
            return self._replacement(self._table)
        return own

    def _merged(self, name: str) -> np.ndarray:
        weight = self._replacement(name) if name in self._saved else self._original(name)
        if (update := self._updates.get(name)) is None:
            return weight
        if name.endswith(_HEAD):
            transposed = weight.shape[-1] == len(update.down) if self._base.paddle_layout else True
        else:
            transposed = not (self._base.paddle_layout or _INPUTS_FIRST.fullmatch(name))
        return merged(name, weight, update, transposed)


def merge(adapter: Adapter, config: Config, base: Stored) -> Stored:
    """Each tensor is merged when it is read."""
    return base._replace(tensors=_Merged(adapter, config, base))
