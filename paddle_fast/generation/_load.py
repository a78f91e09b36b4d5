"""`load`: from a name, a checkpoint, a model object or an export to a model on a device."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from paddle import nn

from ..base import _checks
from ..base._config import Config
from ..base._devices import Place, download, is_cpu, name_of
from ..base._dtypes import DTYPES
from ..base._names import right_name, unknown
from ..base._tensors import to_tensor
from ..engine import _core, _library, _ranks
from ..engine._calls import fingerprint
from ..families._registry import check_config, read_checkpoint, refuse_settings
from ..formats._adapter import Adapter, read_adapter
from ..formats._checkpoint import Checkpoint
from ..formats._exported import MANIFEST, Exported
from ..formats._locate import find_adapter, find_model
from ..formats._merging import merge
from ..text._auto_tokenizer import read_folder_tokenizer
from ..weights._formats import PRECISIONS
from ._drafts import with_drafts
from ._loaded import Loaded
from ._model import Model, model_of
from ._model_object import read_object
from ._prepare import prepare

# Rounding costs a smaller model few of its right guesses, and halves its time.
_DRAFT_PRECISION = "int8_dynamic"


def load(
    name: str | os.PathLike[str] | nn.Layer,
    precision: str = "auto",
    device: str | None = None,
    threads: int | None = None,
    tensor_parallel: int = 1,
    pipeline_parallel: int = 1,
    *,
    cache_precision: str | None = None,
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    draft: str | os.PathLike[str] | nn.Layer | Model | bool | None = None,
    vocab_file: str | os.PathLike[str] | None = None,
    src_vocab: str | os.PathLike[str] | None = None,
    trg_vocab: str | os.PathLike[str] | None = None,
    **settings: object,
) -> Model:
    """Loads a hub name, a model's folder, a PaddleNLP YAML, or an exported folder.

    A PaddleNLP or PaddleFormers model in memory is copied as it is now.
    precision: how matrices are stored. "auto" takes, for each, the narrowest of float32, float16
        and bfloat16 that loses no bit; on a GPU, always 16 bits.
    device: "cpu", "gpu" or "gpu:N"; by default Paddle's current one.
    threads: CPU threads, at most one per core; by default the cores, up to 16.
    tensor_parallel, pipeline_parallel: split each layer, or the layers, across the processes of a
        paddle.distributed job; see docs/parallel.md.
    cache_precision: how keys and values are stored: "float32", "float16" or "bfloat16". By default
        float32, or what an export was made with.
    revision: a branch, tag or commit of a model on the hub; see docs/hub.md.
    adapter: a LoRA adapter's folder or hub name, to merge into the weights; see docs/adapters.md.
    draft: a smaller model, or what `load` takes for one, to propose tokens to a lone sequence. By
        default a quantised copy of a 16-bit decoder does; True makes one of any decoder, and False
        none. The results are the same; see docs/generation.md.
    vocab_file, or src_vocab and trg_vocab: a PaddleNLP model's vocabularies.
    settings: outrank the keys of its YAML, such as init_from_params; see docs/models.md.
    """
    _checks.choice("precision", precision, PRECISIONS)
    if cache_precision is not None:
        _checks.choice("cache_precision", cache_precision, DTYPES)
    threads = None if threads is None else _checks.integer("threads", threads, 1)
    split = _ranks.find_split(tensor_parallel=tensor_parallel, pipeline_parallel=pipeline_parallel)
    place = _ranks.own_place(device)
    own = ["precision", "device", "threads", "tensor_parallel", "pipeline_parallel"]
    own += ["cache_precision", "revision", "adapter", "draft"]
    for key in settings:
        if right_name(key, own):
            raise TypeError(unknown("load", key, own))
    settings.update(vocab_file=vocab_file, src_vocab=src_vocab, trg_vocab=trg_vocab)
    settings = {key: value for key, value in settings.items() if value is not None}
    _require_usable(place)
    drafting = _read_draft(draft)
    ready = partial(
        prepare,
        precision=precision,
        place=place,
        threads=threads,
        split=split,
        cache_precision=cache_precision,
    )
    if not isinstance(name, str | os.PathLike):
        refuse_settings("a model in memory", settings)
        if revision is not None:
            raise ValueError(f"revision is {revision!r}; only a model on the hub has revisions")
        merging = None if adapter is None else partial(merge, read_adapter(find_adapter(adapter)))
        return Model(with_drafts(ready(read_object(name, merging)), drafting))
    folder, lora = find_model(name, revision, adapter, check_config)
    if (folder / MANIFEST).exists():
        refuse_settings(folder, settings)
        if lora:
            raise ValueError(
                f"{folder} is an export, whose packed weights take no adapter; load the checkpoint "
                "that it was made from"
            )
        if split.world > 1:
            raise ValueError(
                f"{folder} is an export, whose packed weights cannot be split across ranks; load "
                "the checkpoint that it was made from"
            )
        exported = _load_exported(folder, precision, place, threads).caching_in(cache_precision)
        return model_of(with_drafts(exported, drafting))
    return Model(with_drafts(ready(_read(folder, lora, settings)), drafting))


def _read_draft(draft: object) -> Loaded | bool | None:
    if draft is None or isinstance(draft, bool):
        return draft
    if isinstance(draft, Model):
        return draft._loaded
    if not isinstance(draft, str | os.PathLike | nn.Layer):
        raise TypeError(
            f"draft is a {type(draft).__name__}; it must be a Model, what load takes for one, True "
            "or False"
        )
    exported = not isinstance(draft, nn.Layer) and Path(draft, MANIFEST).expanduser().exists()
    return load(draft, "auto" if exported else _DRAFT_PRECISION, "cpu", draft=False)._loaded


def _read(folder: Path, adapter: Adapter | None, settings: Mapping[str, object]) -> Checkpoint:
    checkpoint = read_checkpoint(folder, partial(merge, adapter) if adapter else None, **settings)
    if adapter is None or adapter.settings.path.parent == folder:
        return checkpoint
    # Training may add tokens or a chat template, and then saves the tokenizer with the adapter.
    values = Config(folder / "config.json").values
    config = Config.of(values, adapter.settings.path.with_name("config.json"))
    tokenizer = read_folder_tokenizer(config, adapter.paddle_layout)
    return replace(checkpoint, tokenizer=tokenizer or checkpoint.tokenizer)


def _require_usable(place: Place) -> None:
    """Runs one small op, so that a GPU that cannot be used is known before a model is fetched."""
    if is_cpu(place):
        return
    try:
        download(fingerprint([to_tensor(np.zeros(1, np.float32), place)], whole=False)[0])
    except (ValueError, RuntimeError) as error:
        cause = _core.why_no_cuda() if _core.describe()["cuda"] == "0" else error
        raise type(error)(f"device is {name_of(place)!r}, but {cause}") from None


def _load_exported(folder: Path, precision: str, place: Place, threads: int | None) -> Loaded:
    exported = Exported(folder)
    if precision not in ("auto", exported.precision):
        raise ValueError(
            f"precision is {precision!r}, but {folder} was exported as {exported.precision!r}; "
            "leave it out, or export the model again"
        )
    _library.load_ops()  # The folder's own library is code, so loading a model never opens it.
    tensors = [to_tensor(array, place) for array in exported.weights()]
    return Loaded(
        exported.description,
        tensors,
        exported.profile,
        exported.tokenizer,
        exported.precision,
        threads,
    )
