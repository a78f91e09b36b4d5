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
_SOURCE = {"source", "src", "from", "original", "term", "word", "phrase"}
_TARGET = {"target", "tgt", "trg", "to", "translation", "translated"}
_NEUTRAL = {"term", "terms", "text", "word", "words", "phrase", "language", "lang"}
_LANGUAGES = """
    ar ara arabic, cs ces czech, da dan danish, de deu german deutsch, el ell greek,
    en eng english, es spa spanish español, fi fin finnish, fr fra french français, he heb hebrew,
    hi hin hindi, hu hun hungarian, id ind indonesian, it ita italian italiano, ja jpn japanese,
    ko kor korean, nl nld dutch, pl pol polish, pt por portuguese, ro ron romanian, ru rus russian,
    sv swe swedish, th tha thai, tr tur turkish, uk ukr ukrainian, vi vie vietnamese, zh zho chinese
"""
_CODES = {name: each.split()[0] for each in _LANGUAGES.split(",") for name in each.split()}


class _Row(NamedTuple):
    line: int
    cells: list[str]  # those that are not empty


def _rows(lines: list[str], delimiter: str) -> list[_Row] | str:
    """Returns the rows that are not empty, or what is wrong with their quotes."""
    reader = csv.reader(
        (f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    rows, line = [], 1
    try:
        for row in reader:
            if cells := [" ".join(cell.split()) for cell in row if cell.strip()]:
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


def _is_reversed(cells: list[str], language: str | None) -> bool | None:
    """Says whether a header puts the target first. Returns None for a row that is no header."""
    first, second = map(_role, cells) if len(cells) == 2 else (None, None)
    if not (first and second) or first == second:
        return None
    return first == "target" or second in ("source", _CODES.get(language or ""))


def _terms(rows: list[_Row] | str, language: str | None) -> list[_Row] | str:
    """Returns the rows of terms, or what is wrong with them. Titles may lie above a header."""
    if isinstance(rows, str):
        return rows
    first = next((i for i, row in enumerate(rows) if len(row.cells) > 1), 0)
    is_reversed = _is_reversed(rows[first].cells, language) if rows else None
    if is_reversed is not None:
        header = rows[first].cells
        rows = [row for row in rows[first + 1 :] if row.cells != header]
    for line, cells in rows:
        if len(cells) != 2:
            return (
                f"line {line} has {len(cells)} cell(s), {', '.join(map(repr, cells[:4]))}; a row "
                "must have a term and its translation, and quotes around a cell with the separator"
            )
    return [_Row(line, cells[::-1] if is_reversed else cells) for line, cells in rows]


def _count_pairs(rows: list[_Row] | str) -> int:
    return 0 if isinstance(rows, str) else sum(len(row.cells) > 1 for row in rows)


def _read_terms(
    lines: list[str], delimiters: Collection[str], language: str | None
) -> list[_Row] | str:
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
    if isinstance(rows := _read_terms(lines, delimiters, language), str):
        raise ValueError(f"cannot read the glossary {path}: {rows}")
    seen: dict[tuple[str, ...], _Row] = {}
    for row in rows:
        earlier = seen.setdefault(words_of(row.cells[0]), row)
        if earlier.cells[1] != row.cells[1]:
            raise ValueError(
                f"the glossary {path} gives {row.cells[0]!r} as {earlier.cells[1]!r} on line "
                f"{earlier.line}, and as {row.cells[1]!r} on line {row.line}; keep one of them"
            )
    return {row.cells[0]: row.cells[1] for row in seen.values()}
