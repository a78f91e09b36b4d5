"""Finds the protected spans that their form gives away: addresses, placeholders, tags and emoji."""

from __future__ import annotations

import html
import itertools

import regex

from ._sentences import SIGN, UNSPACED, WIDE
from ._spans import LETTER, Kind, Span


def _not_after(pattern: str) -> str:
    """Matches at a word's start. The letter of a written line break is no part of a word."""
    return rf"(?:(?<!{pattern})|(?<=\\[nNrt]))"


# Each repeat below is bounded or possessive, or starts at a word's edge, so that the time is linear
# in the line's length.
_EDGE, _NAME_EDGE = _not_after(LETTER), _not_after(r"[\w&]")
_ROOT_EDGE, _PATH_EDGE = _not_after(f"{LETTER}|[/<]"), _not_after(r"[\w./\\-]")
_IN_URL = rf"[^\s<>\"`\\()\[\]\u201c\u201d\xab\xbb{WIDE}{UNSPACED}\p{{Emoji_Presentation}}]"
_URL_REST = (
    rf"(?:{_IN_URL}|\({_IN_URL}*+\)|\[{_IN_URL}*+\]|(?<=[/=#_])[{UNSPACED}]++)+"
    r"(?<![.,;:!?'*\u2019\u2026])"
)
_PART = rf"(?:{LETTER}|[_$%@+~*.-])++"  # of a path
_BACKSLASH = r"\\(?!(?-i:n\p{Lu}\p{Ll}))"  # Before a capitalised word, \n is a line break.
# A name without a scheme or a root is an address only if it has one of these endings.
_ENDINGS = (
    "com|org|net|edu|gov|info|io|ai|app|dev|au|br|ca|ch|cn|co|de|es|eu|fr|jp|kr|nl|pl|ru|se|uk|"
    "cfg|conf|cpp|css|csv|dll|docx?|exe|gif|gz|html?|ini|jpe?g|js|json|log|md|mp[34]|pdf|php|png|"
    "pptx?|py|sh|sql|svg|toml|txt|xlsx?|xml|ya?ml|zip"
)


def _element(names: str, group: str) -> str:
    """Matches an element with all its content."""
    return rf"<(?P<{group}>{names})\b[^<>]*+>(?s:(?!</?(?P={group})\b).)*+</(?P={group})>"


_BREAKS = [
    _element("pre|script|style", "block"),
    r"(?m:^```[^`\n]*+\n(?s:(?!^```).)*+```)",
    r"[\t\n\v\f\x1c-\x1e\x85\u2028\u2029]",
    r"(?-i:\\[nNrt])",  # A path has already taken those that belong to it.
]
_MARKS = [
    r"<!--(?s:(?!<!--|-->).)*+-->|<[!?][^<>]++>",
    r"\{\\[^{}]++\}|\{%[^{}]*%\}|<%(?!=)[^<>]*%>",  # codes of subtitles and templates
    r"\x1b\[[\d;]*+m",  # a terminal's colours
    r"(?=\p{Emoji_Presentation}|.\ufe0f|\p{Emoji_Modifier_Base}\p{Emoji_Modifier})" + SIGN,
]
_WORDS = [
    _element("code|kbd|samp", "code"),
    r"(?<!`)(?P<ticks>`{1,3})(?![\s`])[^`\n]++(?<!\s)(?P=ticks)",
    rf"{_EDGE}(?:[a-z][a-z\d+]{{1,15}}://|mailto:|tel:|www\.){_URL_REST}",
    rf"{_EDGE}(?:{LETTER}|[._%+'-]){{1,64}}+@(?:{LETTER}|-)++(?:\.(?:{LETTER}|-)++)+",
    # Paths: Windows's, whose folders may have spaces, then Unix's, then relative ones.
    rf"{_EDGE}(?:[a-z]:|%\w++%|\\)\\(?:{_PART}(?: (?:{_PART}|\(x86\))){{0,3}}{_BACKSLASH})*+"
    rf"(?:{_PART})?",
    rf"{_ROOT_EDGE}(?:~|\.\.?|[a-z]:|\$\w++)?(?:/{_PART})++/?",
    rf"{_PATH_EDGE}[\w.-]++(?:\\(?!(?-i:[nN]|[rt]\P{{Ll}}|[rt]$|u[\da-fA-F]{{4}})){_PART})++",
    rf"{_PATH_EDGE}(?:[a-z\d_-]++[./])+(?-i:{_ENDINGS})\b(?:[/?#]{_URL_REST})?",
    rf"{_PATH_EDGE}(?:[\w-]++/){{2,}}+(?!{LETTER})|(?<=^|[\s(])\.(?-i:[a-z]{{2,}})[\w-]*+",
    # Placeholders: {name}, {{ name }}, ${x}, $x, $(x), <%= x %>, %NAME%, %s, %(name)s and %%.
    r"[$#%]?\{(?![\\%])(?=[{#]|[^\s{}]*+[{}]|\s*+[\w.]++\s*+[,:|}])"
    r"(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\}",
    r"\$[a-z_]\w*+|\$\([\w.]++\)|<%=[^<>]*%>|(?-i:%[A-Z_]{2,}+%)|%%",
    r"(?<!\d)%(?:\(\w++\)|\d++\$)?[-+#]?\d*+(?:\.\d++)?(?-i:(?:ll?|z)?[sdifugxXeEcrpv@]|(?<=\d))",
    r"%\d*+(?-i:[sd])\b",
    # Names: @user, #topic, snake_case and __dunder__.
    rf"{_NAME_EDGE}[@#][a-z_](?:{LETTER}|_)++",
    rf"{_NAME_EDGE}(?:[a-z\d]++(?:_[a-z\d]++)++|__[a-z_]+__(?!\w))",
]
_ESCAPE = r"&(?:[a-z]\w{1,30}|#\d{1,7}|#x[\da-f]{1,6});|\\['\"]|(?-i:\\u)[\da-f]{4}"
_TAG = r"""<(?P<slash>/?)(?P<name>[a-z][\w:.-]*+|\d++)(?:\s(?:[^<>"]|"[^<"]*+")*+|/)?>"""
_LINK_END = r"""\](?:\((?:<[^<>]*+>|(?:[^\s()]|\([^\s()]*+\))++)(?: "[^"]*+")?\)|\[[^\[\]]*+\])"""
_EMPHASIS = r"(?:\*{1,3}+|_{1,3}+|~~)"
_GROUPS = {
    "word": "|".join(_WORDS),
    "break": "|".join(_BREAKS),
    "mark": "|".join(_MARKS),
    "escape": _ESCAPE,
    "tag": _TAG,
    "link": rf"!?\[(?=[^\[\]]++{_LINK_END})|{_LINK_END}",
    "opens": rf"{_NAME_EDGE}(?<!\*){_EMPHASIS}(?=[^\s*_])",
    "closes": rf"(?<=[^\s*_]){_EMPHASIS}(?![\w*])",
}
_SPAN = regex.compile("|".join(f"(?P<{k}>{v})" for k, v in _GROUPS.items()), regex.IGNORECASE)
# Most lines have no span, and this finds that out many times as fast.
_MAY_HAVE_SPAN = regex.compile(
    r"""[^\p{L}\p{N} ,.;:!?'"()\p{Pd}\p{Pi}\p{Pf}]|\.\p{Ll}|(?i:www\.|tel:)"""
)
_FULL_STOP = regex.compile(r"(?r)(?<=[^./\\])\.+$|(?<=\w[/\\])\.$")  # at the end of a path
_BLOCKS = regex.compile(
    "address|article|aside|blockquote|body|br|(?:fig)?caption|d[dlt]|details|div|fieldset|figure|"
    "footer|form|h[1-6r]|head(?:er)?|html|legend|li|main|nav|[ou]l|option|p|pre|section|select|"
    "summary|t(?:able|body|foot|head|itle|[dhr])"
)
_STYLES = regex.compile(r"[bgisu]|em|font|span|strong|su[bp]|\W+|_+")  # may change within a word
_VOID = regex.compile(r"(?is)<(?:img|input|link|meta|wbr)\b.*|.*/>")
_READ_AS_TEXT = regex.compile(r"""[\p{L}'"\p{Pi}\p{Pf}]""")


def _escape(start: int, text: str) -> Span:
    """A model must read an escaped letter or quote to understand its sentence."""
    is_code = text.startswith("\\u")
    meaning = chr(int(text[2:], 16)) if is_code else html.unescape(text).removeprefix("\\")
    if _READ_AS_TEXT.fullmatch(meaning):
        return Span(start, start + len(text), Kind.ESCAPE, text, meaning)
    kind = Kind.SPACE if meaning.isspace() else Kind.WORD
    return Span(start, start + len(text), kind, text)


def _span(match: regex.Match[str]) -> Span:
    text, name = match[0], ""
    if match["escape"]:
        return _escape(match.start(), text)
    if match["word"]:
        kind, text = Kind.WORD, _FULL_STOP.sub("", text)
    elif match["break"] or (match["tag"] and _BLOCKS.fullmatch(match["name"].lower())):
        kind = Kind.BREAK
    elif match["tag"] and _VOID.fullmatch(text):
        line, end = match.string, match.end()
        touches = (line[match.start() - 1 : match.start()] + line[end : end + 1]).strip(" .,!?")
        kind = Kind.MARK if touches else Kind.WORD
    elif match["tag"]:
        name, kind = match["name"].lower(), Kind.CLOSE if match["slash"] else Kind.OPEN
    elif match["link"]:
        name, kind = "link text", Kind.CLOSE if text[0] == "]" else Kind.OPEN
    elif match["mark"]:
        kind = Kind.MARK
    else:
        name, kind = text, Kind.OPEN if match["opens"] else Kind.CLOSE
    return Span(match.start(), match.start() + len(text), kind, text, name)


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


def _part_elements(line: str, spans: list[Span]) -> None:
    """Elements that touch, as a menu's items do, are separate texts."""
    for last, tag in itertools.pairwise(spans):
        if (last.kind, tag.kind) != (Kind.CLOSE, Kind.OPEN) or last.end != tag.start:
            continue
        are_styles = _STYLES.fullmatch(last.name) and _STYLES.fullmatch(tag.name)
        if not are_styles or line[tag.end : tag.end + 1].isupper():
            if tag.partner:
                tag.partner.partner = None
            tag.kind, tag.partner = Kind.BREAK, None


def marked_up(line: str, literal: bool) -> list[Span]:
    """Unless the line is `literal`, a lone tag may name a special token, and is left as text."""
    if not _MAY_HAVE_SPAN.search(line):
        return []
    spans = list(map(_span, _SPAN.finditer(line)))
    _pair_tags(spans)
    as_text = set()
    for span in spans:
        if span.kind not in (Kind.OPEN, Kind.CLOSE) or span.partner:
            continue
        before, after = line[span.start - 1 : span.start], line[span.end : span.end + 1]
        if span.text in ("*", "_") or not literal:
            as_text.add(span)
        elif before.isspace() and not after.isalnum():  # In "use the <b> tag" it opens nothing.
            span.kind = Kind.WORD
    spans = [span for span in spans if span not in as_text]
    _part_elements(line, spans)
    return spans
