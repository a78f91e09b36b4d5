"""`load`, and the model that it returns."""

from __future__ import annotations

import functools
import os
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path

import numpy as np
from paddle import Tensor

from ..base import _checks
from ..base._devices import Place, download, is_cpu, name_of
from ..base._names import right_name, unknown
from ..base._tensors import to_tensor
from ..engine import _core, _library, _ranks
from ..engine._calls import fingerprint, fusion_score
from ..engine._description import serialise
from ..engine._requests import ScoreRequest, Sources
from ..families._registry import read_checkpoint, refuse_settings
from ..formats._exported import MANIFEST, Exported
from ..formats._locate import find_model
from ..weights._packing import PRECISIONS, check_names, pack
from ..weights._sharding import SlicedArrays, share
from . import _inputs, _options, _stream, _texts
from ._batch import read_batch, read_sources
from ._conversation import Conversation
from ._decoding import Run
from ._loaded import Loaded
from ._own_loop import OwnLoop
from ._results import Generation, collect, require_room_for_attentions
from ._scheduler import decode_batch


class Model:
    """A loaded checkpoint, made by `load`. Threads may share one."""

    def __init__(self, loaded: Loaded) -> None:
        self._loaded = loaded

    def generate(
        self,
        inputs: object = None,
        attention_mask: object = None,
        *,
        inputs_embeds: object = None,
        output_attentions: bool = False,
        **options: object,
    ) -> Generation:
        """Generates from strings, chat messages, lists of ids, or a tensor with its mask.

        The options have Hugging Face's names and meanings; docs/generation.md lists them.
        """
        model = self._loaded
        if _checks.flag("output_attentions", output_attentions) and model.profile.decoder_only:
            raise ValueError(
                "output_attentions=True would have no effect: this model has no cross-attention"
            )
        batch = read_batch(model, model.profile, inputs, attention_mask, inputs_embeds, options)
        if output_attentions:
            require_room_for_attentions(batch)
        return collect(batch, decode_batch(batch), output_attentions)

    def stream(
        self,
        inputs: object = None,
        attention_mask: object = None,
        *,
        inputs_embeds: object = None,
        **options: object,
    ) -> Generator[_stream.Token, None, None]:
        """Yields the tokens of `generate` as they are made. It works only while it is read."""
        model = self._loaded
        profile = _options.with_one_hypothesis(model.profile, options, "a stream")
        batch = read_batch(model, profile, inputs, attention_mask, inputs_embeds, options)
        batch.check()  # A bad argument is refused now, and not when the first token is read.
        run = Run(model, batch.options, batch.request())
        return _stream.tokens(batch, run.slices(_stream.SLICE_MS))

    def conversation(self, messages: object = ()) -> Conversation:
        """A chat that starts from `messages`, and keeps its cache from turn to turn."""
        return Conversation(self._loaded, messages)

    def score(
        self,
        sources: object,
        targets: object,
        attention_mask: object = None,
        *,
        inputs_embeds: object = None,
        split_special_tokens: bool | None = None,
    ) -> list[list[float]]:
        """The log-probability of each token of each target, given its source, in one pass."""
        model, split = self._loaded, split_special_tokens
        padded = read_sources(model, sources, attention_mask, inputs_embeds, split)
        prompts = padded.prompts(model.profile)
        ids = _inputs.read_targets(targets, prompts, model.profile, model.tokenizer, split)
        given = Sources(padded.source, padded.mask, start_id=model.profile.start_id)
        request = ScoreRequest(given, ids[:, None], threads=model.threads)
        values = download(fusion_score(model.description, model.weights, request)[0])
        return [row[0, :n].tolist() for row, n in zip(values, (ids != -1).sum(1), strict=True)]

    def encode(
        self,
        text: object,
        add_special_tokens: bool = False,
        *,
        split_special_tokens: bool | None = None,
    ) -> list[int]:
        """The ids of a piece of output, as bad_words_ids, stop_words_ids and prefix_ids take them.

        With `add_special_tokens`, and for chat messages, the ids that `generate` reads as an input.
        """
        tokenizer = _texts.require_tokenizer(self._loaded.tokenizer, "it cannot encode text")
        if _texts.is_chat(text):
            return _texts.read_chat("text", text, tokenizer, split_special_tokens)
        as_input = _checks.flag("add_special_tokens", add_special_tokens)
        literal = _texts.is_literal(split_special_tokens, tokenizer.split_special_tokens)
        read = tokenizer.encode if as_input else tokenizer.encode_output
        return read(_checks.text("text", text), literal)

    def decode(self, ids: object, skip_special_tokens: bool = True) -> str:
        """The text of an output's ids."""
        tokenizer = _texts.require_tokenizer(self._loaded.tokenizer, "it cannot decode ids")
        special = not _checks.flag("skip_special_tokens", skip_special_tokens)
        return tokenizer.decode(_checks.token_ids("ids", ids, 2**31), special=special)

    def __call__(self, tokens: object, mask: object = None, input_pos: object = None) -> Tensor:
        """A decoder-only model's float32 logits [batch, length, vocabulary]; see docs/loop.md."""
        return self._own_loop.forward(tokens, mask, input_pos)

    def setup_caches(
        self, batch_size: int, dtype: object = None, max_seq_len: int | None = None
    ) -> None:
        """Makes later calls of the model keep their keys and values, in the slots `input_pos`."""
        self._own_loop.setup_caches(batch_size, dtype, max_seq_len)

    def reset_caches(self) -> None:
        """Empties the caches, for another prompt."""
        self._own_loop.reset_caches()

    @functools.cached_property
    def _own_loop(self) -> OwnLoop:
        return OwnLoop(self._loaded)


def load(
    name: str | os.PathLike[str],
    precision: str = "auto",
    device: str | None = None,
    threads: int | None = None,
    tensor_parallel: int = 1,
    pipeline_parallel: int = 1,
    *,
    vocab_file: str | os.PathLike[str] | None = None,
    src_vocab: str | os.PathLike[str] | None = None,
    trg_vocab: str | os.PathLike[str] | None = None,
    **settings: object,
) -> Model:
    """Loads a Hugging Face name or folder, a PaddleNLP folder or YAML, or an exported folder.

    precision: how matrices are stored. "auto" takes, for each, the narrowest of float32, float16
        and bfloat16 that loses no bit; on a GPU, always 16 bits.
    device: "cpu", "gpu" or "gpu:N"; by default Paddle's current one.
    threads: CPU threads, at most one per core; by default the cores, up to 16.
    tensor_parallel, pipeline_parallel: split each layer, or the layers, across the processes of a
        paddle.distributed job; see docs/parallel.md.
    vocab_file, or src_vocab and trg_vocab: a PaddleNLP model's vocabularies.
    settings: outrank the keys of its YAML, such as init_from_params; see docs/models.md.
    """
    _checks.choice("precision", precision, PRECISIONS)
    threads = None if threads is None else _checks.integer("threads", threads, 1)
    split = _ranks.find_split(tensor_parallel=tensor_parallel, pipeline_parallel=pipeline_parallel)
    place = _ranks.own_place(device)
    own = ["precision", "device", "threads", "tensor_parallel", "pipeline_parallel"]
    for key in settings:
        if right_name(key, own):
            raise TypeError(unknown("load", key, own))
    settings.update(vocab_file=vocab_file, src_vocab=src_vocab, trg_vocab=trg_vocab)
    settings = {key: value for key, value in settings.items() if value is not None}
    _require_usable(place)
    folder = find_model(name)
    if (folder / MANIFEST).exists():
        refuse_settings(folder, settings)
        if split.world > 1:
            raise ValueError(
                f"{folder} is an export, whose packed weights cannot be split across ranks; load "
                "the checkpoint that it was made from"
            )
        return Model(_load_exported(folder, precision, place, threads))
    checkpoint = read_checkpoint(folder, **settings)
    dynamic = precision == "int8_dynamic"
    description, weights = serialise(checkpoint.records, byte_inputs=dynamic)
    needed = [name for weight in weights for name in weight.names]
    check_names(checkpoint.tensors, needed, checkpoint.spare)
    _library.load_ops()
    if split.world > 1:
        split = _ranks.connect(split, place, precision=precision, model=description)
        description, weights = serialise(share(checkpoint.records, split), byte_inputs=dynamic)
    halved = precision == "auto" and not is_cpu(place)
    stored = "16-bit" if halved else precision.removesuffix("_dynamic")
    arrays = pack(weights, SlicedArrays(checkpoint.tensors), stored)
    tensors = [to_tensor(array, place) for array in arrays]
    profile = replace(checkpoint.profile, split=split.world > 1)
    return Model(Loaded(description, tensors, profile, checkpoint.tokenizer, precision, threads))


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
