"""A chat whose turns go on from the last one's keys and values."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator
from typing import Literal

from ..base import _checks
from ..text._subword_tokenizer import SubwordTokenizer
from . import _options, _results, _stream, _texts
from ._batch import read_batch
from ._decoding import Run
from ._loaded import Loaded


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
        self._turn: Run | None = None  # Only the latest turn may add to the messages.
        self._kept: Run | None = None  # The latest to give a token. It holds its pages.

    def __reduce__(self) -> tuple[object, ...]:
        return Conversation, (self._model, self.messages)

    def generate(self, text: str, **options: object) -> _results.Generation:
        """The reply to the user's `text`. Both join `messages`, unless the call fails."""
        asked, turn = self._ask(text, options, "rows")
        with self._ending(turn):
            result = _results.collect(turn.batch, turn.all_rows())
            self._require_current(turn)
            self._keep(turn)
        assert result.texts is not None
        self.messages += [asked, {"role": "assistant", "content": result.texts[0][0]}]
        return result

    def stream(self, text: str, **options: object) -> Generator[_stream.Token, None, None]:
        """The reply's tokens. `messages` holds the reply as far as it has been read."""
        asked, turn = self._ask(text, options, "tokens")

        def tokens() -> Generator[_stream.Token, None, None]:
            reply = {"role": "assistant", "content": ""}
            with self._ending(turn):
                for count, token in enumerate(_stream.tokens(turn)):
                    self._require_current(turn)
                    if count == 0:
                        self._keep(turn)
                        self.messages += [asked, reply]
                    reply["content"] += token.text or ""
                    yield token

        return _stream.Stream(turn, tokens())

    def _ask(
        self, text: str, options: _options.Keywords, deliver: Literal["rows", "tokens"]
    ) -> tuple[dict[str, str], Run]:
        asked = {"role": "user", "content": _checks.text("text", text)}
        profile = _options.with_one_hypothesis(self._model.profile, options, "a conversation")
        batch = read_batch(self._model, profile, [*self.messages, asked], None, None, options)
        # A split model shares no session, so a conversation stays in that of its first turn.
        session = self._kept.request.session if self._kept and profile.split else None
        turn = Run(batch, deliver, session=session, hold=True)
        earlier, self._turn = self._turn, turn
        if earlier:
            earlier.request.cancel()
        return asked, turn

    def _require_current(self, turn: Run) -> None:
        if self._turn is not turn:
            raise RuntimeError("this reply was left unfinished when the next turn began") from None

    def _keep(self, turn: Run) -> None:
        earlier, self._kept = self._kept, turn
        if earlier:
            earlier.close()

    @contextlib.contextmanager
    def _ending(self, turn: Run) -> Iterator[None]:
        self._require_current(turn)
        try:
            yield
        except Exception:
            self._require_current(turn)  # The next turn has cancelled this one.
            raise
        finally:
            if turn is self._kept:
                turn.request.cancel()
            else:
                turn.close()
