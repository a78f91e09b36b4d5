"""The model that `load` returns."""

from __future__ import annotations

import functools
import math
from collections.abc import Generator, Mapping
from concurrent.futures import Future
from typing import Any

from paddle import Tensor

from ..base import _checks
from ..base._devices import download
from ..base._names import unknown
from ..engine._calls import fusion_score
from ..engine._requests import ScoreRequest
from ..engine._session import FOREVER
from . import _futures, _inputs, _languages, _options, _stream, _texts
from ._assembly import Translation
from ._batch import Batch, read_batch, read_sources
from ._conversation import Conversation
from ._decoding import Run, decode_batch
from ._loaded import Loaded
from ._options import Keywords
from ._own_loop import OwnLoop
from ._results import Generation, collect, cross_attentions, require_room_for_attentions
from ._task import Task
from ._translation import LINES_AT_ONCE, Translator


class Model:
    """A loaded checkpoint, made by `load`. Threads may share one, and then share its steps."""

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
        batch = self._batch(inputs, attention_mask, inputs_embeds, output_attentions, options)
        found = decode_batch(batch)
        return collect(batch, found, cross_attentions(batch, found) if output_attentions else None)

    def submit(
        self,
        inputs: object = None,
        timeout: float | None = None,
        *,
        attention_mask: object = None,
        inputs_embeds: object = None,
        output_attentions: bool = False,
        **options: object,
    ) -> Future[Generation]:
        """Starts `generate`, and returns its future, which can be cancelled until it is done.

        After `timeout` seconds the request stops, and the future holds a TimeoutError.
        """
        if self._loaded.profile.split:
            raise ValueError(
                "a model that is split across ranks takes one call at a time, in the same order on "
                "every rank; use generate"
            )
        milliseconds = None
        if timeout is not None and not (isinstance(timeout, float) and timeout == math.inf):
            if (seconds := _checks.real("timeout", timeout)) < 0:
                raise ValueError(f"timeout is {timeout}; it must be at least 0 seconds, or None")
            milliseconds = math.ceil(seconds * 1000) if seconds * 1000 < FOREVER else None
        batch = self._batch(inputs, attention_mask, inputs_embeds, output_attentions, options)
        return _futures.submit(batch, output_attentions, milliseconds)

    def _batch(
        self, inputs: object, mask: object, embeds: object, attentions: bool, options: Keywords
    ) -> Batch:
        model = self._loaded
        if _checks.flag("output_attentions", attentions) and model.profile.decoder_only:
            raise ValueError(
                "output_attentions=True would have no effect: this model has no cross-attention"
            )
        batch = read_batch(model, model.profile, inputs, mask, embeds, options)
        if attentions:
            require_room_for_attentions(batch)
        return batch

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
        return _stream.stream(Run(batch, "tokens"))

    def translate(
        self,
        texts: object,
        target_language: str | None = None,
        source_language: str | None = None,
        glossary: Mapping[str, str] | None = None,
        *,
        split: str | None = None,
        prefix: str | None = None,
        raw: bool = True,
        avoid_unknown: bool = False,
        **options: object,
    ) -> list[Translation]:
        """Translates each text sentence by sentence, and keeps its layout, markup and addresses.

        `options` are generate's; docs/translation.md explains the rest.
        """
        rows = [texts] if isinstance(texts, str) else _checks.sequence("texts", texts)
        options |= {"target_language": target_language, "source_language": source_language}
        task = Task(self._loaded, options, prefix, _checks.flag("raw", raw))
        translator = Translator(task, glossary, split, avoid_unknown)
        found: dict[int, Translation] = {}
        # Texts are numbered as the command numbers its lines, so that they sample alike.
        for first in range(0, len(rows), LINES_AT_ONCE):
            lines = dict(enumerate(rows[first : first + LINES_AT_ONCE], first + 1))
            for finished in translator.translate(lines, lambda n: f"texts[{n - 1}]"):
                found |= finished
        return [found[number] for number in sorted(found)]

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
        **options: object,
    ) -> list[list[float]]:
        """The log-probability of each token of each target, given its source, in one pass.

        `options` are generate's for languages, positions, token types and roles.
        """
        model, keywords = self._loaded, {**options, "split_special_tokens": split_special_tokens}
        for name in options.keys() - {*_options.LAYOUT, *_options.LANGUAGES}:
            raise TypeError(unknown("score", name, [*_options.LAYOUT, *_options.LANGUAGES]))
        padded = read_sources(model, sources, attention_mask, inputs_embeds, keywords)
        prompts = padded.prompts(model.profile)
        start_ids = _languages.choose_targets(model, keywords, len(prompts))[1]
        padded = padded._replace(start_ids=start_ids)
        ids = _inputs.read_targets(targets, prompts, model.profile, model.tokenizer, keywords)
        request = ScoreRequest(padded.rows(model), ids[:, None], threads=model.threads)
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


class MemoryModel(Model):
    """A decoder whose encoder is the caller's: a FasterGenerator, or what `load` makes of one."""

    def generate(  # type: ignore[override]
        self, memory: object, memory_lengths: object = None, **options: Any
    ) -> Generation:
        return super().generate(memory, memory_lengths, **_without_inputs(options))

    def submit(  # type: ignore[override]
        self, memory: object, memory_lengths: object = None, **options: Any
    ) -> Future[Generation]:
        return super().submit(memory, attention_mask=memory_lengths, **_without_inputs(options))

    def stream(  # type: ignore[override]
        self, memory: object, memory_lengths: object = None, **options: Any
    ) -> Generator[_stream.Token, None, None]:
        return super().stream(memory, memory_lengths, **_without_inputs(options))

    def score(  # type: ignore[override]
        self, memory: object, targets: object, memory_lengths: object = None
    ) -> list[list[float]]:
        return super().score(memory, targets, memory_lengths)


def _without_inputs(options: dict[str, Any]) -> dict[str, Any]:
    for name in ("inputs", "attention_mask", "inputs_embeds", "memory_mask"):
        if options.pop(name, None) is not None:
            raise TypeError(
                f"{name} is given, but this model takes memory, an encoder's output that is padded "
                "on the right, and memory_lengths"
            )
    return options


def model_of(loaded: Loaded) -> Model:
    return MemoryModel(loaded) if loaded.facts.memory_width else Model(loaded)
