"""The interface of every tokenizer, and the detokenizer that turns ids into text."""

from __future__ import annotations

import abc
import copy
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

# This character stands for an unknown token, and for bytes that are not a whole character.
REPLACEMENT = "\ufffd"

_MAX_PENDING = 64  # After this many tokens, a stream stops waiting for the rest of a character.

# transformers' clean_up_tokenization_spaces takes the spaces out of these, in this order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class Languages(NamedTuple):
    """The language codes of a multilingual translation model."""

    ids: Mapping[str, int]  # from a code, such as "deu_Latn", "de" or "de_DE", to its token
    source: str | None
    target: str | None
    starts_output: bool  # The target's code is the decoder's start token, not its first output.
    ends_source: bool = False  # The source's code follows its end token, and does not open it.


class PromptLayout(NamedTuple):
    """How a model that has no encoder reads a prompt which holds its source."""

    token_types: list[int]
    positions: list[int]
    bidirectional: int  # This many leading tokens all see each other.


class Tokenizer(abc.ABC):
    """In a text that is encoded as `literal`, the name of a control token is ordinary text."""

    pad_id: int | None = None
    clean_up = False  # whether decoding removes the spaces before punctuation
    unsettled = re.compile(r" [ 'nvr]*\Z")  # the end of a text that `cleaned` may yet change
    split_special_tokens = False  # whether a plain prompt is literal unless the caller says
    languages: Languages | None = None
    language_pair: Sequence[str | None] = (None, None)  # of a bilingual model, if its files say
    task_prefixes: Mapping[str, str] = {}  # tokens that choose the target language, by its code

    def in_languages(self, source: str | None, target: str | None) -> Tokenizer:
        """Returns a view that marks texts with these codes. None keeps the folder's default."""
        if self.languages is None:
            return self
        view, own = copy.copy(self), self.languages
        view.languages = own._replace(source=source or own.source, target=target or own.target)
        return view

    def layout(self, ids: Sequence[int]) -> PromptLayout | None:
        """Returns None if a prompt is read from left to right, and has no token types."""
        return None

    @abc.abstractmethod
    def encode(self, text: str, literal: bool = False) -> list[int]:
        """Returns a source's ids, with the special tokens that the tokenizer puts around it."""

    @abc.abstractmethod
    def encode_output(self, text: str, literal: bool = False, whole: bool = False) -> list[int]:
        """Returns an output's ids. Only a `whole` output gains special tokens."""

    def encode_after(self, prompt: Sequence[int], text: str, literal: bool) -> list[int]:
        """Returns the ids of `text` as a continuation of the prompt's ids."""
        return self.encode_output(text, literal)

    @abc.abstractmethod
    def has_unknown(self, ids: Sequence[int]) -> bool:
        """Says whether an output has the unknown token, or an id that the tokenizer lacks."""

    def source_has_unknown(self, source: Sequence[int]) -> bool:
        """Says whether a source has the unknown token, so that some of its text was lost."""
        return self.has_unknown(source)

    @abc.abstractmethod
    def token_bytes(self, vocabulary: int) -> list[bytes]:
        """Returns the UTF-8 bytes that each id adds in the middle of an output."""

    @abc.abstractmethod
    def join(self, ids: Sequence[int], special: bool = False) -> str:
        """Returns the text of the ids alone, with or without the `special` tokens' names."""

    @abc.abstractmethod
    def save(self, folder: Path) -> dict[str, object]:
        """Writes its files, and returns the arguments that read them back from an export."""

    def cleaned(self, text: str) -> str:
        """Removes the spaces that `clean_up` asks to."""
        for spaced in _SPACED:
            text = text.replace(spaced, spaced.strip())
        return text

    def decode(self, ids: Sequence[int], prompt: Sequence[int] = (), special: bool = False) -> str:
        """Returns what the ids add to the prompt's text. A stream's pieces add up to the same."""
        return Detokenizer(self, prompt, special).finish(ids)


class Detokenizer:
    """Turns ids into text one at a time, at a cost that does not grow with the text."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], special: bool = False) -> None:
        self._tokenizer, self._special = tokenizer, special
        # A token's text depends on what precedes it, so the ids last shown are decoded again. They
        # start at a whole character.
        whole = (i for i in reversed(range(len(prompt))) if self._is_whole(prompt[i]))
        self._context = list(prompt[next(whole, 0) :])
        self._pending: list[int] = []
        self._uncleaned = ""  # The next token may still remove spaces from this text.

    def _join(self, ids: Sequence[int]) -> str:
        return self._tokenizer.join(ids, self._special)

    def _is_whole(self, token: int) -> bool:
        text = self._join([token])
        return bool(text) and REPLACEMENT not in text

    def _new_text(self, ids: list[int]) -> str:
        before, after = self._join(self._context), self._join(self._context + ids)
        # A prompt of ids may end within a character, which these then complete.
        for kept in (before, before.rstrip(REPLACEMENT)):
            if after.startswith(kept):
                return after[len(kept) :]
        return self._join(ids)  # One bad fallback byte spoils the good ones before it.

    def _cleaned(self, text: str, last: bool) -> str:
        if not self._tokenizer.clean_up:
            return text
        text = self._uncleaned + text
        unsettled = None if last else self._tokenizer.unsettled.search(text)
        end = unsettled.start() if unsettled else len(text)
        text, self._uncleaned = text[:end], text[end:]
        return self._tokenizer.cleaned(text)

    def add(self, token: int, last: bool) -> str:
        """Returns the text that this token completes, which may be empty."""
        self._pending.append(token)
        text = self._new_text(self._pending)
        unfinished = text.endswith(REPLACEMENT) and not self._tokenizer.has_unknown([token])
        if not last and (not text or (unfinished and len(self._pending) < _MAX_PENDING)):
            return ""
        self._context, self._pending = self._pending, []
        return self._cleaned(text, last)

    def finish(self, ids: Sequence[int]) -> str:
        """Returns what `add` would for all the ids, with one decoding if they form valid text."""
        if REPLACEMENT not in (text := self._new_text(list(ids))):
            return self._cleaned(text, last=True)
        return "".join(self.add(token, i == len(ids)) for i, token in enumerate(ids, 1))
