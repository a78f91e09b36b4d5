"""How a line is cut and protected, and how its spans come back, without any model."""

import random
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_fast.text._glossary import Glossary
from paddle_fast.text._restoring import restore
from paddle_fast.text._segments import Line, Rules


def cut(text, glossary=None, longest=200, language="en", knows=str.isascii):
    """As for a model that knows only ASCII."""
    terms = Glossary(glossary or {})
    return Line(text, Rules(language, True, terms, knows, knows, lambda s: len(s) <= longest))


def read(text, **options):
    return [sentence.text for sentence in cut(text, **options).sentences]


def written(line, model, align):
    parts, at = [], 0
    for sentence in line.sentences:
        text, _ = restore(line.text, sentence, model(sentence.text), align)
        parts += line.copy(at, sentence.start), text
        at = sentence.end
    return "".join(parts) + line.copy(at, len(line.text))


@pytest.mark.parametrize(
    "marked",
    [
        "It rains.| Dr. Li met Ms. Cho at 5 a.m. on Monday.| Why?",
        'She said: "Stop.| Go home."| (Then it ended.| Really.)',
        '"Why not?" he asked.| Nobody knew.',
        "two dogs play.| a cat sleeps.",
        "他说\uff1a“你好。|再见。”|然后走了\uff01|好吗\uff1f",
    ],
)
def test_sentences(marked):
    found = read(marked.replace("|", ""), knows=lambda _: True)
    assert found == [part.strip() for part in marked.split("|")]


@pytest.mark.parametrize(
    "span",
    [
        "https://en.example.org/wiki/Bus_(computing)?a=1&b=~2#top",
        "www.example.org/a",
        "example.org/a?b=c",
        "o'neil+x@mail.example.co.uk",
        r"C:\Program Files (x86)\My App\new.txt",
        r"\\server\share\a.txt",
        r"%APPDATA%\tool",
        "/etc/hosts",
        "~/.config/a-b.d/",
        "src/main.py",
        "{name}",
        "{0:>8.2f}",
        "{{ user.name }}",
        "{n, plural, one {# file} other {# files}}",
        "${HOME}",
        "$HOME",
        "%s",
        "%1$s",
        "%(total)s",
        "%1",
        "AT&amp;T",
        "$(name)",
        "<%= name %>",
        "%d%%",
        "19%d",
        "user_name",
        r"data\reports",
        ".env",
        "example.de",
        "tel:+123",
        "Acme™",
        "`ls -l`",
        "<code>a = b</code>",
        '<img src="a>b.png">',
        "</s>",
        "<b>{name}</b>",
        "{n}th",
        "Łódź",
        "Lo\u0301dz",
        "m²",
        "¥700",
        "東京",
    ],
)
def test_a_span_is_one_word(span):
    for text, expected in [("See {}.", "See QX."), ("Is {}, then, good?", "Is QX, then, good?")]:
        (sentence,) = cut(text.format(span)).sentences
        assert (sentence.text, [each.span.text for each in sentence.spans]) == (expected, [span])


@pytest.mark.parametrize(
    "text",
    ["50% of it, a 5%-share and/or $5", "x < y and y > z", "{a set of words}", "No. #1 AT&T"],
)
def test_prose_is_no_span(text):
    assert read(text, language=None) == [text]


@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        ("  - 1. <i>One two.</i> 🍕", ["One two."]),
        ("Name\tAge<br>City\\nTown\r\nLand", ["Name", "Age", "City", "Town", "Land"]),
        ("A <b>red</b>, un<i>us</i>ual 🚗 [car](http://a.b)", ["A red, unusual car"]),
        ("%d of {count}, not 37 or %s", ["58 of 76, not 37 or QX"]),
        ('A&nbsp;b<sup>1</sup> don&#39;t \\"c\\"', ['A b don\'t "c"']),
        ('{\\an8}<i class="x"></i>One{% if a %} <img src="b">two', ["One two"]),
        ("<b>Name:</b>Jo <a>one</a><a>two</a><main>Three", ["Name: Jo one", "two", "Three"]),
        ("See http://a.b\\nC:\\c\\nThen:\\tmore", ["See QX", "Then:", "more"]),
        ('***A*** _b_ [c](d "e") [f][g] 5* h', ["A b c f 5* h"]),
        ("A\n<script>\nvar b;\n</script>\n```py\nprint(c)\n```\nD", ["A", "D"]),
        ("QX has {a} and {b} {c}", ["QX has QY and QZ"]),
        ("00:01,000 --> 00:03,500", []),
        ("<p>{a}: http://a.b</p>", []),
    ],
)
def test_what_the_model_reads(text, sentences):
    assert read(text) == sentences


def test_a_long_sentence_is_cut_at_its_best_boundary():
    text = "One two three, four five six seven; eight nine ten, eleven twelve."
    assert read(text, longest=40) == [text[:35], text[36:]]
    assert read("一二三四\uff0c五六七八九十", longest=8, knows=bool) == [
        "一二三四\uff0c",
        "五六七八九十",
    ]
    assert read("a" * 40, longest=10) == ["a" * 10] * 4
    assert read(text, longest=10, language=None) == [text]


def test_terms():
    glossary = {"US": "USA", "cat": "Katze", "cat food": "Futter", "St. Ives": "Ives", "猫": "chat"}

    def terms(text):
        return [each.terms for each in cut(text, glossary, knows=bool).sentences]

    assert terms("Let us concatenate cats at /a/cat.") == [[]]
    assert terms("Cat  <b>food</b> in the US. A CAT's bowl.") == [["Futter", "USA"], ["Katze"]]
    assert terms("We saw St. Ives and 一只猫") == [["Ives", "chat"]]
    assert written(cut("Use Node.js", {"Node.js": "NodeJS"}), str, None) == "Use NodeJS"
    assert read("%d in a hall", glossary={"hall": "Halle 37"}) == ["58 in a hall"]
    line = cut("To Łódź or Austria.\tŁódź", {"Łódź": "Lodsch", "Austria": "Österreich"})
    assert written(line, str.lower, None) == "to Lodsch or Österreich.\tLodsch"


@pytest.mark.parametrize(
    ("made", "expected", "forced"),
    [
        ("qy und Qx.", "%c und %s.", False),
        ("QX QX und QY.", "%s und %c.", True),
        ("und QY.", "%s und %c.", True),
    ],
)
def test_each_stand_in_comes_back_once(made, expected, forced):
    def in_order(units, ranges):
        return np.array([[end > start > 0 for start, end in ranges]] * len(units), float)

    line = cut("%s and %c.")
    assert restore(line.text, *line.sentences, made, in_order) == (expected, forced)


def test_a_quote_comes_out_escaped_as_it_went_in():
    assert written(cut(r"Don\'t say &quot;{a}&quot;"), lambda _: 'l\'x "QX"', None) == (
        r"l\'x &quot;{a}&quot;"
    )


@pytest.mark.parametrize("text", [r'"Say \"hi\" now"', r"'Don\'t'", "caf&eacute; or café"])
def test_a_bare_character_stays_bare_beside_an_escaped_one(text):
    def in_place(units, ranges):
        return np.array([[a <= start < b for a, b in ranges] for start, _ in units], float)

    assert written(cut(text, knows=bool), str, in_place) == text


def test_very_many_tags_keep_their_order():
    text = "a " + "<b>" * 2000 + "b" + "</b>" * 2000 + " c"
    assert written(cut(text), str, lambda units, ranges: np.zeros((3, 2))).count("<b></b>") == 1


def generated(draw, numbers, depth=0):
    """Well-formed XML, in which each span has a number of its own."""
    parts = []
    for _ in range(draw.randint(1, 5)):
        kind, n = draw.randrange(8), next(numbers)
        if kind < 2 and depth < 3:
            parts.append(f"<t{n}_>{generated(draw, numbers, depth + 1)}</t{n}_>")
        else:
            spans = [f"{{v{n}_}}", f"http://a.b/{n}_/", f"é{n}_"]
            parts.append(draw.choice([*spans, "🍕", "word", "Some more.", "End. Start", "a, b"]))
    return " ".join(parts)


def test_spans_survive_and_tags_nest_whatever_the_model_does():
    draw, noise = random.Random(0), np.random.default_rng(0)

    def careless(text):
        words = text.split()
        return " ".join(draw.choices(words, k=draw.randint(0, len(words) + 2)))

    for _ in range(500):
        text = generated(draw, iter(range(10**6)))
        line = cut(text, longest=draw.choice([12, 200]))
        found = written(
            line, careless, lambda units, ranges: noise.random((len(units), len(ranges)))
        )
        pattern = r"</?t\d+_>|\{v\d+_\}|http://a.b/\d+_/|é\d+_|🍕"
        assert sorted(re.findall(pattern, found)) == sorted(re.findall(pattern, text))
        ElementTree.fromstring(f"<root>{found}</root>")


PIECES = [
    *"aB .\n\t\"'(){}<>/\\%$@`*[]é東🍕\u200b\u200d\r\u3002\0",
    "<b>",
    "</b>",
    "**",
    "No. ",
    "&nbsp;",
    "_",
    "\\n",
    "QX",
]


@settings(max_examples=400, deadline=None)
@given(st.lists(st.sampled_from(PIECES) | st.characters(codec="utf-8"), max_size=30).map("".join))
def test_no_character_is_lost_or_doubled(text):
    line = cut(text, {"a B": "x"}, longest=6)
    found = written(line, str, lambda units, ranges: np.zeros((len(units), len(ranges))))
    assert sorted("".join(found.split())) == sorted("".join(text.split()))
