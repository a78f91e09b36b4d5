"""Reads a glossary of two columns, as an editor or a spreadsheet saves it."""

from __future__ import annotations

import csv
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ..text._glossary import words_of
from ._input import read_lines

_DELIMITERS = "\t;,"

# A header's cells are made of these words. Each language's names start with its code.
_SOURCE = {"source", "src", "from", "original", "term", "word", "phrase", "原文"}
_TARGET = {"target", "tgt", "trg", "to", "translation", "translated", "译文"}
_NEUTRAL = {"term", "terms", "text", "word", "words", "phrase", "language", "lang"}
_LANGUAGES = """
    ar ara arabic, cs ces czech, da dan danish, de deu german deutsch allemand, el ell greek,
    en eng english englisch anglais inglés 英文 英语, es spa spanish español, fi fin finnish,
    fr fra french français französisch, he heb hebrew, zh zho chinese 中文,
    hi hin hindi, hu hun hungarian, id ind indonesian, it ita italian italiano, ja jpn japanese,
    ko kor korean, nl nld dutch, pl pol polish, pt por portuguese, ro ron romanian, ru rus russian,
    sv swe swedish, th tha thai, tr tur turkish, uk ukr ukrainian, vi vie vietnamese
"""
_CODES = {name: each.split()[0] for each in _LANGUAGES.split(",") for name in each.split()}


class _Row(NamedTuple):
    line: int
    cells: dict[int, str]  # those that are not empty, by column


class _Term(NamedTuple):
    line: int
    source: str
    target: str


def _rows(lines: list[str], delimiter: str) -> list[_Row] | str:
    """Returns the rows that are not empty, or what is wrong with their quotes."""
    reader = csv.reader(
        (f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    rows, line = [], 1
    try:
        for row in reader:
            if cells := {i: " ".join(cell.split()) for i, cell in enumerate(row) if cell.strip()}:
                rows.append(_Row(line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        return f"line {line} is badly quoted ({error}); quote the whole cell, and double its quotes"
    return rows


def _role(cell: str) -> str | None:
    """Returns "source", "target" or a language's code, if the cell may be a column's heading."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"\b([a-z]{2,3})[-_][A-Z]\w+", r"\1", cell).lower())
    known = {*_SOURCE, *_TARGET, *_NEUTRAL, *_CODES}
    if not words or not known.issuperset(words):
        return None
    if _TARGET.intersection(words):
        return "target"
    languages = [_CODES[word] for word in words if word in _CODES]
    if (_SOURCE - _NEUTRAL).intersection(words) or (_SOURCE.intersection(words) and not languages):
        return "source"
    return languages[0] if languages else None


def _columns(cells: dict[int, str], language: str | None) -> tuple[int, int] | None:
    """Returns the source's and the target's column, if the row is a header that names just two."""
    roles = {column: role for column, cell in cells.items() if (role := _role(cell))}
    if len(roles) > 2:  # Then "id" is no language.
        roles = {column: role for column, role in roles.items() if cells[column].lower() != "id"}
    if len(roles) != 2 or len(names := set(roles.values())) != 2:
        return None
    (first, first_role), (second, second_role) = roles.items()
    own = _CODES.get(language or "")
    if own and names.isdisjoint({"source", "target", own}):  # "it,es" is an English term.
        return None
    is_reversed = first_role == "target" or second_role in ("source", own)
    return (second, first) if is_reversed and first_role != "source" else (first, second)


def _terms(rows: list[_Row] | str, language: str | None) -> list[_Term] | str:
    """Returns the terms, or what is wrong with them. Titles may lie above a header."""
    if isinstance(rows, str):
        return rows
    first = next((i for i, row in enumerate(rows) if len(row.cells) > 1), 0)
    header = rows[first].cells if rows else {}
    if columns := _columns(header, language):
        rows = [row for row in rows[first + 1 :] if row.cells != header]
    terms = []
    for line, cells in rows:
        # Under a header, further columns hold notes. A cell without a heading was split off.
        wanted = columns if columns and cells.keys() <= header.keys() else list(cells)
        found = [cells[column] for column in wanted if column in cells]
        if len(found) != 2 or (columns and wanted is not columns):
            return (
                f"line {line} has {len(cells)} cell(s), {str(list(cells.values()))[1:-1]:.80}; a "
                "row must have a term and its translation in their columns, further columns need a "
                "header such as source,target,note, and a cell with the separator needs quotes"
            )
        terms.append(_Term(line, *found))
    return terms


def _count_pairs(rows: list[_Row] | str) -> int:
    return 0 if isinstance(rows, str) else sum(len(row.cells) > 1 for row in rows)


def _read_terms(
    lines: list[str], delimiters: Collection[str], language: str | None
) -> list[_Term] | str:
    tables = {delimiter: _rows(lines, delimiter) for delimiter in delimiters}
    readings = {delimiter: _terms(rows, language) for delimiter, rows in tables.items()}
    good = {d: terms for d, terms in readings.items() if terms and not isinstance(terms, str)}
    if "\t" in good or len(good) == 1:  # No term holds a tab.
        return next(iter(good.values()))
    if good:
        return (
            "its columns may be parted by semicolons or by commas; add a header, such as "
            "source;target"
        )
    # The delimiter that comes closest has the most telling complaint.
    used = [delimiter for delimiter in tables if any(delimiter in line for line in lines)]
    closest = max(used or tables, key=lambda delimiter: _count_pairs(tables[delimiter]))
    return readings[closest] or "it has no terms"


def read_glossary(path: Path, encoding: str, language: str | None) -> dict[str, str]:
    """`language` is the source's, for a header that names the languages."""
    lines = read_lines(path, encoding, "--glossary-encoding")
    delimiters = list(_DELIMITERS)
    if stated := re.fullmatch('"?sep=(.)"?', lines[0] if lines else ""):  # as Excel reads it
        lines[0], delimiters = "", [stated[1]]
    if isinstance(terms := _read_terms(lines, delimiters, language), str):
        raise ValueError(f"cannot read the glossary {path}: {terms}")
    seen: dict[tuple[str, ...], _Term] = {}
    for term in terms:
        earlier = seen.setdefault(words_of(term.source), term)
        if earlier.target != term.target:
            raise ValueError(
                f"the glossary {path} gives {term.source!r} as {earlier.target!r} on line "
                f"{earlier.line}, and as {term.target!r} on line {term.line}; keep one of them"
            )
    return {term.source: term.target for term in seen.values()}
