"""Finds the protected spans of a line: the text that must come out as it went in."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import regex

from ._sentences import SIGN, UNSPACED


class Kind(enum.Enum):
    BREAK = enum.auto()  # ends a sentence, as a tab or <p> does
    WORD = enum.auto()  # has a part in the sentence's grammar, so the model reads a stand-in
    MARK = enum.auto()  # has none, as an emoji, so the model reads the sentence without it
    OPEN = enum.auto()  # a mark that opens some words, as <b> does
    CLOSE = enum.auto()


@dataclass(eq=False)
class Span:
    start: int
    end: int
    kind: Kind
    text: str  # what comes out, which only a glossary makes differ from what went in
    name: str = ""  # of a tag
    partner: Span | None = None  # a tag's other half, if the line has it


# A letter or digit of a script that has spaces. Every repeat below is bounded or possessive, and
# starts at a word's edge, so that the time is linear in the line's length.
LETTER = rf"(?:(?![{UNSPACED}])[\p{{L}}\p{{N}}]\p{{M}}{{0,8}}+)"
_EDGE = rf"(?<!{LETTER})"
_WIDE = r"\u3000-\u303f\uff01-\uff20"  # Chinese and Japanese punctuation
_IN_URL = rf"[^\s<>\"`()\[\]\u201c\u201d\xab\xbb{_WIDE}{UNSPACED}\p{{Emoji_Presentation}}]"
_URL_REST = (
    rf"(?:{_IN_URL}|\({_IN_URL}*+\)|\[{_IN_URL}*+\]|(?<=[/=#_])[{UNSPACED}]++)+"
    r"(?<![.,;:!?'*\u2019\u2026])"
)
_PART = rf"(?:{LETTER}|[_$%@+~*.-])++"  # of a path
_EXTENSIONS = (
    "com|org|net|edu|gov|io|dev|cfg|conf|cpp|css|csv|dll|docx?|exe|gif|gz|html?|ini|jpe?g|js|json|"
    "log|md|mp[34]|pdf|php|png|pptx?|py|sh|sql|svg|toml|txt|xlsx?|xml|ya?ml|zip"
)
_WORDS = [
    r"<(?P<verbatim>code|kbd|samp|pre|script|style)\b[^<>]*+>.{0,2000}?</(?P=verbatim)>",
    r"<!--(?:(?!<!--).){0,2000}?-->|<[!?][^<>]++>|(?<!`)(?P<ticks>`{1,3})(?![\s`])[^`]++(?<!\s)(?P=ticks)",
    rf"{_EDGE}(?:[a-z][a-z\d+]{{1,15}}://|mailto:|www\.){_URL_REST}",
    rf"{_EDGE}(?:{LETTER}|[._%+'-]){{1,64}}+@(?:{LETTER}|-)++(?:\.(?:{LETTER}|-)++)+",
    # Paths: Windows's, whose folders may have spaces, then Unix's, then relative ones.
    rf"{_EDGE}(?:[a-z]:|%\w++%|\\)\\(?:{_PART}(?: (?:{_PART}|\(x86\))){{0,3}}\\)*+(?:{_PART})?",
    rf"(?<!{LETTER}|[/<])(?:~|\.\.?|[a-z]:|\$\w++)?(?:/{_PART})++/?",
    rf"(?<![\w.\\-])[\w.-]++(?:\\(?![nrt]){_PART})++",
    rf"(?<![\w./-])(?:[a-z\d_-]++[./])+(?-i:{_EXTENSIONS})\b(?:[/?#]{_URL_REST})?",
    # Placeholders: {name}, {{ name }}, ${x}, $x, %s, %(name)s, %NAME%, &amp;, @name and #tag.
    r"[$#%]?\{(?=[{%#\\]|[^\s{}]*+[{}]|\s*+[\w.]++\s*+[,:|}])"
    r"(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\}",
    r"\$[a-z_]\w*+|(?-i:%[A-Z_]{2,}+%)|&(?:[a-z]\w{1,30}|#\d{1,7}|#x[\da-f]{1,6});",
    r"(?<!\d)%(?:\(\w++\)|\d++\$)?[-+#]?\d*+(?:\.\d++)?(?-i:(?:ll?|z)?[sdifugxXeEcrpv@]|(?<=\d))",
    rf"(?<![\w&])[@#][a-z_](?:{LETTER}|_)++",
]
_TAG = r"""<(?P<slash>/?)(?P<name>[a-z][\w:.-]*+|\d++)(?:\s(?:[^<>"]|"[^<"]*+")*+|/)?>"""
_MARKDOWN = (
    r"(?P<link>!?\[(?=[^\[\]]++\]\([^\s()]++\))|\]\([^\s()]++\))"
    r"|(?P<strong>(?<![\w*])\*\*(?=[^\s*])|(?<=[^\s*])\*\*(?![\w*]))"
)
_BREAK = r"[\t\n\v\f\x1c-\x1e\x85\u2028\u2029]|\\[nN]|\\[rt](?!\p{Ll})"
_COLOUR = r"\x1b\[[\d;]*+m"  # a terminal's code
_EMOJI = r"(?=\p{Emoji_Presentation}|.\ufe0f|\p{Emoji_Modifier_Base}\p{Emoji_Modifier})" + SIGN
_SPAN = regex.compile(
    rf"(?P<word>{'|'.join(_WORDS)})|(?P<tag>{_TAG})|{_MARKDOWN}|(?P<break>{_BREAK})|{_COLOUR}|{_EMOJI}",
    regex.IGNORECASE,
)
# Most lines have no span, and this finds that out many times as fast.
_MAY_HAVE_SPAN = regex.compile(r"""[^\p{L}\p{N} ,.;:!?'"()\p{Pd}\p{Pi}\p{Pf}]|\.\p{Ll}|\u2139""")
_BLOCKS = regex.compile(
    r"(?i)blockquote|body|br|caption|d[dlt]|div|h[1-6r]|head|html|li|[ou]l|option|p|section|"
    r"t(?:able|body|head|itle|[dhr])"
)
_VOID = regex.compile(r"(?i)<(?:img|input)\b.*|.*/>")

_UNIT = regex.compile(rf"{LETTER}(?:{LETTER}|[\u200c\u200d])*+|{SIGN}")
_BEFORE, _AFTER = (regex.compile(rf"{way}(?:{LETTER}|_)*") for way in ("(?r)", ""))
_AS_MARK = regex.compile(rf"[\p{{P}}\p{{C}}]|(?<!{LETTER})\p{{So}}|\p{{So}}(?!{LETTER})")


def _span(match: regex.Match[str]) -> Span:
    text, name, end = match[0], "", match.end()
    if match["word"]:
        # A full stop after a path ends the sentence.
        kind, text = Kind.WORD, regex.sub(r"(?r)(?<=[^./\\])\.+$|(?<=\w[/\\])\.$", "", text)
        end = match.start() + len(text)
    elif match["break"] or (match["tag"] and _BLOCKS.fullmatch(match["name"])):
        kind = Kind.BREAK
    elif match["tag"]:
        name = match["name"].lower()
        kind = Kind.WORD if _VOID.fullmatch(text) else Kind.CLOSE if match["slash"] else Kind.OPEN
    elif match["link"]:
        name, kind = "[", Kind.CLOSE if text[0] == "]" else Kind.OPEN
    elif match["strong"]:
        follows_word = match.string[match.start() - 1 : match.start()].strip()
        opens = not follows_word or match.string[end : end + 1].isalnum()
        name, kind = "**", Kind.OPEN if opens else Kind.CLOSE
    else:
        kind = Kind.MARK
    return Span(match.start(), end, kind, text, name)


def _pair_tags(spans: list[Span]) -> None:
    """A tag that is still open when an outer one closes gets no partner."""
    stack: list[Span] = []
    depths: dict[str, list[int]] = {}  # where each name is on the stack
    for span in spans:
        if span.kind is Kind.OPEN:
            depths.setdefault(span.name, []).append(len(stack))
            stack.append(span)
        elif span.kind is Kind.CLOSE and depths.get(span.name):
            depth = depths[span.name][-1]
            span.partner, stack[depth].partner = stack[depth], span
            while len(stack) > depth:
                depths[stack.pop().name].pop()


def marked_up(line: str, literal: bool) -> list[Span]:
    """Finds the spans that their form gives away.

    Unless the line is `literal`, a lone tag may name a special token, and is left to the model.
    """
    if not _MAY_HAVE_SPAN.search(line):
        return []
    spans = list(map(_span, _SPAN.finditer(line)))
    _pair_tags(spans)
    lone = {span for span in spans if span.name and not span.partner}
    for span in lone:
        # In "use the <b> tag" it opens nothing.
        before, after = line[span.start - 1 : span.start], line[span.end : span.end + 1]
        if before.isspace() and not after.isalnum():
            span.kind = Kind.WORD
    return spans if literal else [span for span in spans if span not in lone]


def unreadable(text: str, can_read: Callable[[str], bool]) -> Iterator[Span]:
    """Finds the words and signs that the tokenizer would lose."""
    if can_read(text):
        return
    for unit in _UNIT.finditer(text):
        if not can_read(unit[0]):
            kind = Kind.MARK if _AS_MARK.match(text, unit.start()) else Kind.WORD
            yield Span(unit.start(), unit.end(), kind, unit[0])


def widen(line: str, span: Span, low: int, high: int) -> None:
    """Extends a word over the letters that touch it, as in {n}th, within these bounds."""
    before, after = _BEFORE.match(line, low, span.start), _AFTER.match(line, span.end, high)
    assert before and after
    span.start, span.end, span.text = before.start(), after.end(), before[0] + span.text + after[0]
