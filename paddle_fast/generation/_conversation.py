"""A chat whose turns share one cache."""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterator
from typing import NamedTuple

from ..base import _checks
from ..engine._requests import Slice
from ..text._subword_tokenizer import SubwordTokenizer
from . import _decoding, _options, _results, _stream, _texts
from ._batch import Batch, read_batch
from ._caches import Caches
from ._decoding import Outputs
from ._loaded import Loaded


class _Turn(NamedTuple):
    batch: Batch
    prompt: list[int]
    limit: int  # the most tokens that the reply may have


class Conversation:
    """Made by `Model.conversation`. A turn computes only the tokens that the cache lacks."""

    def __init__(self, model: Loaded, messages: object) -> None:
        reader = _texts.require_tokenizer(model.tokenizer, "it cannot hold a conversation")
        if not (
            isinstance(reader, SubwordTokenizer) and reader.chat and model.profile.decoder_only
        ):
            raise ValueError("a conversation needs a decoder-only model with a chat template")
        self.messages = _texts.read_messages("messages", messages)
        """The turns so far. They may be edited: the cache is kept as far as it still fits."""
        self._model = model
        self._caches: Caches | None = None
        self._cached: list[int] = []  # the ids whose keys and values the caches hold
        self._turn: _Turn | None = None  # Only the latest turn may write the caches.
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return Conversation, (self._model, self.messages)

    def generate(self, text: str, **options: object) -> _results.Generation:
        """The reply to the user's `text`. Both join `messages`, unless the call fails."""
        asked, turn = self._ask(text, options)
        (outputs,) = self._slices(turn, None)
        self._require_current(turn)
        result = _results.collect(turn.batch, [{0: outputs.hypotheses(0)}])
        assert result.texts is not None
        self.messages += [asked, {"role": "assistant", "content": result.texts[0][0]}]
        return result

    def stream(self, text: str, **options: object) -> Generator[_stream.Token, None, None]:
        """The reply's tokens. `messages` holds the reply as far as it has been read."""
        asked, turn = self._ask(text, options)

        def tokens() -> Generator[_stream.Token, None, None]:
            reply = {"role": "assistant", "content": ""}
            slices = self._slices(turn, _stream.SLICE_MS)
            for count, token in enumerate(_stream.tokens(turn.batch, slices)):
                self._require_current(turn)
                if count == 0:
                    self.messages += [asked, reply]
                reply["content"] += token.text or ""
                yield token

        return tokens()

    def _ask(self, text: str, options: _options.Keywords) -> tuple[dict[str, str], _Turn]:
        asked = {"role": "user", "content": _checks.text("text", text)}
        profile = _options.with_one_hypothesis(self._model.profile, options, "a conversation")
        batch = read_batch(self._model, profile, [*self.messages, asked], None, None, options)
        (limit,) = batch.check().tolist()
        self._turn = turn = _Turn(batch, batch.sources.source[0].tolist(), limit)
        return asked, turn

    def _require_current(self, turn: _Turn) -> None:
        if self._turn is not turn:
            raise RuntimeError("this reply was left unfinished when the next turn began")

    def _make_room(self, turn: _Turn) -> None:
        """Keeps the cached tokens that start the prompt, and makes room for the whole turn."""
        prompt = turn.prompt
        # The last token is always computed, for its logits.
        pairs = enumerate(zip(self._cached, prompt[:-1], strict=False))
        shortest = min(len(self._cached), len(prompt) - 1)
        del self._cached[next((i for i, (old, new) in pairs if old != new), shortest) :]
        needed, most = len(prompt) + turn.limit, turn.batch.options.search.max_positions or 2**31
        if self._caches is None or self._caches.capacity < needed:
            try:  # Doubling keeps the cost of the copies in proportion to the chat's length.
                self._resize(min(2 * needed, most))
            except MemoryError:
                self._resize(needed)

    def _resize(self, capacity: int) -> None:
        if self._caches is None:
            self._caches = Caches(self._model, 1, capacity)
        else:
            self._caches.used = len(self._cached)
            self._caches.grow(capacity)

    def _slices(self, turn: _Turn, milliseconds: int | None) -> Iterator[Outputs]:
        options, run = turn.batch.options, None
        while True:
            with self._lock:
                self._require_current(turn)
                if run is None:
                    with _decoding.naming_the_length(options):
                        self._make_room(turn)
                    request = turn.batch.request()._replace(cached=len(self._cached))
                    run = _decoding.Run(self._model, options, request, self._caches)
                outputs = run.advance(Slice(milliseconds))
                if made := outputs.hypotheses(0)[0].ids:
                    self._cached = turn.prompt + made[:-1]
            yield outputs
            if not outputs.running_copies:
                return
