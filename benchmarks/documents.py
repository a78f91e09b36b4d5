"""What `Model.translate` costs and gains: paragraphs, protected spans, glossaries and raw text."""

from __future__ import annotations

import argparse
import random
import re
from collections.abc import Iterator
from pathlib import Path

import sacrebleu
import sacremoses

import paddle_fast as pf
from paddle_fast.generation._sources import Source, decode_sources

from .common import T5_PREFIX, TRANSLATOR, medians_in_turn, parser_with_threads, print_table

Row = list[object]

PARAGRAPH, SPAN_SENTENCES, TERM_SENTENCES = 5, 500, 300
SPANS = [
    "https://example.org/a_{0}?x=1&y=~2#top",
    "user.{0}+news@example.org",
    r"C:\Users\u{0}\file.txt",
    "/var/log/app_{0}.log",
    "{{name{0}}}",
    "${{value{0}}}",
    "%{0}$s",
    "\u0141\xf3d\u017a{0}",
    "{0} \xb5m",
    "\u6771\u4eac{0}",
]
EMOJI, TAGS = "\U0001f355", [("<b>", "</b>"), ('<a href="/page">', "</a>")]
NAME = re.compile(r"(?<=[a-z,] )[A-Z][a-z]{2,}(?: [A-Z][a-z]{2,})*(?=[ ,.])")


def chrf(texts: list[str], references: list[str]) -> str:
    return f"{sacrebleu.corpus_chrf(texts, [references]).score:.2f}"


def texts_of(results: list[pf.Translation]) -> list[str]:
    return [result.text for result in results]


def paragraph_rows(model: pf.Model, pairs: list[tuple[str, str]], turns: int) -> Iterator[Row]:
    lines, references = map(list, zip(*pairs, strict=True))
    found: dict[str, list[str]] = {}

    def bare() -> None:
        sources = [Source("a line", model.encode(T5_PREFIX + line, True)) for line in lines]
        parts = decode_sources(model._loaded, sources, {})
        texts = {row: model.decode(made[0].ids) for part in parts for row, made in part.items()}
        found["Whole lines, nothing protected"] = [texts[row] for row in sorted(texts)]

    def translate() -> None:
        found["`translate`"] = texts_of(model.translate(lines))

    def joined(texts: list[str]) -> list[str]:
        return [" ".join(texts[i : i + PARAGRAPH]) for i in range(0, len(texts), PARAGRAPH)]

    seconds = medians_in_turn([bare, translate], turns)
    for (name, texts), time in zip(found.items(), seconds, strict=True):
        scores = chrf(texts, references), chrf(joined(texts), joined(references))
        yield [name, *scores, f"{time:.1f}"]
    for split in ("sentences", "none"):
        texts = texts_of(model.translate(joined(lines), split=split))
        yield [f"Paragraphs, `split={split!r}`", "", chrf(texts, joined(references)), ""]


def with_spans(line: str, name: str, number: int, draw: random.Random) -> tuple[str, list[str]]:
    """Puts a span in a name's place, and now and then adds an emoji and a pair of tags."""
    words = line.replace(name, "\0").split()
    spans = [draw.choice(SPANS).format(number)]
    if draw.random() < 0.5:
        first, tags = draw.randrange(len(words)), draw.choice(TAGS)
        last = min(first + draw.randrange(4), len(words) - 1)
        words[first] = tags[0] + words[first]
        words[last] += tags[1]
        spans += tags
    if draw.random() < 0.3:
        words.insert(draw.randrange(len(words) + 1), EMOJI)
        spans.append(EMOJI)
    return " ".join(words).replace("\0", spans[0]), spans


def span_row(model: pf.Model, pairs: list[tuple[str, str]]) -> Row:
    """The rest of a sentence is what is left without the spans, or without the name."""
    draw, cases = random.Random(0), []
    for line, reference in pairs:
        names = [
            name for name in NAME.findall(line) if line.count(name) == reference.count(name) == 1
        ]
        cases += [(line, reference, draw.choice(names))] if names else []
    cases = cases[:SPAN_SENTENCES]
    made = [with_spans(line, name, n, draw) for n, (line, _, name) in enumerate(cases, 1)]
    results = model.translate([line for line, _ in made])
    rests, kept = [], 0
    for (_, spans), text in zip(made, texts_of(results), strict=True):
        # A unit is protected apart from its number.
        kept += sum(text.count(span.split()[-1]) == 1 for span in spans)
        rests.append(re.sub("|".join(map(re.escape, spans)), "", text))
    plain = texts_of(model.translate([line for line, _, _ in cases]))
    plain = [text.replace(name, "") for text, (_, _, name) in zip(plain, cases, strict=True)]
    references = [reference.replace(name, "") for _, reference, name in cases]
    forced = sum(any("force" in problem for problem in each.problems) for each in results)
    total = sum(len(spans) for _, spans in made)
    return [
        len(cases),
        f"{kept} of {total}",
        forced,
        chrf(rests, references),
        chrf(plain, references),
    ]


def term_rows(model: pf.Model, pairs: list[tuple[str, str]], turns: int) -> Iterator[Row]:
    """Each term is a word of the reference, keyed by a source word that no other line has."""
    draw, pairs = random.Random(0), pairs[:: max(1, len(pairs) // TERM_SENTENCES)]
    everything = re.findall(r"\w+", " ".join(line for line, _ in pairs).lower())
    glossary, cases = dict[str, str](), []
    for line, reference in pairs:
        keys = [w for w in re.findall(r"\b[a-z]{4,}\b", line) if everything.count(w) == 1]
        words = list(dict.fromkeys(re.findall(r"\b[^\W\d]{5,}\b", reference)))
        # A word that the model cannot spell would take the place of an unrelated key.
        words = [word for word in words if model.decode(model.encode(word)) == word]
        if count := min(draw.randint(1, 3), len(keys), len(words)):
            cases.append((line, reference, terms := draw.sample(words, count)))
            glossary |= zip(keys, terms, strict=False)
    lines, references, wanted = map(list, zip(*cases, strict=True))
    found: dict[str, list[str]] = {}

    def plain() -> None:
        found["Beam 4"] = texts_of(model.translate(lines, num_beams=4))

    def forced() -> None:
        found["With the glossary"] = texts_of(
            model.translate(lines, glossary=glossary, num_beams=4)
        )

    seconds = medians_in_turn([plain, forced], turns)
    for (name, texts), time in zip(found.items(), seconds, strict=True):
        shown = [term in text for text, terms in zip(texts, wanted, strict=True) for term in terms]
        share = f"{sum(shown)} of {len(shown)}"
        yield [name, len(lines), share, chrf(texts, references), f"{time:.1f}"]


def raw_rows(folder: Path, threads: int) -> Iterator[Row]:
    model = pf.load(folder, threads=threads)
    lines, references = (
        (folder / name).read_text("utf-8").splitlines()
        for name in ("test.bpe.en", "test.reference.de")
    )
    detokenizer, tokenizer = sacremoses.MosesDetokenizer("en"), sacremoses.MosesTokenizer("de")
    ordinary = [detokenizer.detokenize(line.replace("@@ ", "").split()) for line in lines]
    split = [text.replace("@@ ", "") for text in texts_of(model.translate(lines, raw=False))]
    raw = [" ".join(tokenizer.tokenize(text)) for text in texts_of(model.translate(ordinary))]
    for name, texts in [("BPE text", split), ("Raw text", raw)]:
        score = sacrebleu.corpus_bleu(texts, [references], tokenize="none", force=True).score
        yield [name, f"{score:.2f}"]


def read_arguments() -> argparse.Namespace:
    parser = parser_with_threads(__doc__)
    parser.add_argument("text", type=Path, help="English sentences of documents, one per line")
    parser.add_argument("reference", type=Path, help="the same in German")
    parser.add_argument("--paddlenlp", type=Path, help="as for benchmarks.quality, with bpe.codes")
    parser.add_argument("--turns", type=int, default=5)
    return parser.parse_args()


def main() -> None:
    arguments = read_arguments()
    sides = (path.read_text("utf-8").splitlines() for path in (arguments.text, arguments.reference))
    pairs = [(line, reference) for line, reference in zip(*sides, strict=True)]
    model = pf.load(TRANSLATOR, device="cpu", threads=arguments.threads)
    if arguments.paddlenlp:
        print_table(["Input", "BLEU"], raw_rows(arguments.paddlenlp, arguments.threads))
    header = ["Sentences", "Spans kept", "Put back by force", "chrF of the rest", "Without spans"]
    print_table(header, [span_row(model, pairs)])
    header = ["Search", "Sentences", "Terms shown", "chrF", "Seconds"]
    print_table(header, term_rows(model, pairs, arguments.turns))
    header = ["Input", "chrF by line", "chrF by paragraph", "Seconds"]
    print_table(header, paragraph_rows(model, pairs, arguments.turns))


if __name__ == "__main__":
    main()
