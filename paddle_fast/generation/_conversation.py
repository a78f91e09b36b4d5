"""A chat whose turns share one cache."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from typing import Any

from ..base import _checks
from ..base._devices import download
from ..engine._calls import Decoded
from ..text._json_tokenizer import JsonTokenizer
from . import _decoding, _options, _results, _stream, _texts
from ._caches import Caches
from ._loaded import Loaded


class Conversation:
    """Made by `Model.conversation`. A turn computes only the tokens that the cache lacks."""

    def __init__(self, model: Loaded, messages: Any) -> None:
        reader = _texts.require_tokenizer(model.tokenizer, "it cannot hold a conversation")
        if not (isinstance(reader, JsonTokenizer) and reader.chat and model.profile.decoder_only):
            raise ValueError("a conversation needs a decoder-only model with a chat template")
        self.messages = _texts.read_messages("messages", messages)
        """The turns so far. They may be edited: the cache is kept as far as it still fits."""
        self._model = model
        self._caches: Caches | None = None
        self._cached: list[int] = []  # the ids whose keys and values it holds
        self._turn: _decoding.Request | None = None  # the only one that may write the cache
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Conversation, (self._model, self.messages)

    def generate(self, text: str, **options: Any) -> _results.Generation:
        """The reply to the user's `text`. Both join `messages`, unless the call fails."""
        asked, request = self._ask(text, options)
        (last,) = deque(self._slices(request, _decoding.SLICE_MS), maxlen=1)
        result = _results.collect(self._model, request, last)
        assert result.texts is not None
        self.messages += [asked, {"role": "assistant", "content": result.texts[0][0]}]
        return result

    def stream(self, text: str, **options: Any) -> Generator[_stream.Token, None, None]:
        """The reply's tokens. `messages` holds the reply as far as it has been read."""
        asked, request = self._ask(text, options)

        def tokens() -> Generator[_stream.Token, None, None]:
            reply = {"role": "assistant", "content": ""}
            slices = self._slices(request, _stream.SLICE_MS)
            for count, token in enumerate(_stream.tokens(self._model, request, slices)):
                self._require_current(request)
                if count == 0:
                    self.messages += [asked, reply]
                reply["content"] += token.text or ""
                yield token

        return tokens()

    def _ask(
        self, text: str, options: Mapping[str, Any]
    ) -> tuple[dict[str, str], _decoding.Request]:
        asked = {"role": "user", "content": _checks.text("text", text)}
        profile = _options.with_one_hypothesis(self._model.profile, options, "a conversation")
        chat = [*self.messages, asked]
        self._turn = request = _decoding.read_call(self._model, profile, chat, None, None, options)
        return asked, request

    def _require_current(self, request: _decoding.Request) -> None:
        if self._turn is not request:
            raise RuntimeError("this reply was left unfinished when the next turn began")

    def _make_room(self, prompt: list[int], fields: Mapping[str, Any]) -> None:
        """Leaves the cache with the part of `prompt` that it has, and room for the rest."""
        # The last token is always computed, for its logits.
        pairs = enumerate(zip(self._cached, prompt[:-1], strict=False))
        shortest = min(len(self._cached), len(prompt) - 1)
        del self._cached[next((i for i, (old, new) in pairs if old != new), shortest) :]
        most = fields["max_positions"] or 2**31
        needed = min(len(prompt) + max(_options.listed(fields["max_new_tokens"])), most)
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

    def _slices(self, request: _decoding.Request, slice_ms: int) -> Iterator[Decoded]:
        prompt, run = request.arrays["source"][0].tolist(), None
        while True:
            with self._lock:
                self._require_current(request)
                if run is None:
                    with _decoding.naming_the_length(request.search):
                        self._make_room(prompt, request.search.fields)
                    run = _decoding.Run(
                        self._model, request, self._caches, cached=len(self._cached)
                    )
                decoded = run.advance(slice_ms)
                if made := _results.trimmed(download(decoded.ids), download(decoded.lengths))[0]:
                    self._cached = prompt + made[:-1]
            yield decoded
            if not download(decoded.running).any():
                return
