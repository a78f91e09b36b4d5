"""Glossaries as editors and spreadsheets save them."""

import pytest

from paddle_fast.cli._glossary_file import read_glossary
from tests.support.commands import translated

TERMS = {"house": "Gebäude", "red, big car": 'der "Wagen"'}
SEMICOLONS = 'house;Gebäude\nred, big car;"der ""Wagen"""\n'
COMMAS = 'house,Gebäude\n"red, big car","der ""Wagen"""\n'


@pytest.fixture
def read(tmp_path):
    def read(data, encoding="utf-8"):
        (tmp_path / "terms").write_bytes(data.encode() if isinstance(data, str) else data)
        return read_glossary(tmp_path / "terms", encoding, "en")

    return read


@pytest.mark.parametrize(
    "data",
    [
        COMMAS,
        SEMICOLONS,
        'house\tGebäude\nred, big car\tder "Wagen"',
        f"source,target\n{COMMAS}".replace("\n", "\r\n").encode("utf-8-sig"),
        f"sep=;\nSource term;Target term\n;\n\n{SEMICOLONS};\n",
        f"Our terms,\n\nEnglish,German\n{COMMAS}{COMMAS}",
        f"en-US;de-DE\n{SEMICOLONS}".replace("\n", "\r"),
        ',house , Gebäude,\n,"red,\nbig car", "der ""Wagen""",\n',
        'id;source;note;target\n1;house;;Gebäude\n2;red, big car;a noun;der "Wagen"',
        'Deutsch;Englisch\nGebäude;house\nder "Wagen";red, big car',
        'target\tsource\nGebäude\thouse\nder "Wagen"\tred, big car',
    ],
)
def test_forms(read, data):
    assert read(data) == TERMS


def test_other_encodings(read):
    assert read(COMMAS.encode("cp1252"), "cp1252") == TERMS
    with pytest.raises(ValueError, match=r"line 1 of .* 0xe4.* --glossary-encoding"):
        read(COMMAS.encode("cp1252"))


@pytest.mark.parametrize("first", ["source,Quelle", "German,Deutsch", "word,Wort", "it,es"])
def test_a_first_term_is_not_taken_for_a_header(read, first):
    assert list(read(f"{first}\n{COMMAS}")) == [first.split(",")[0], *TERMS]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a,b;c\n", "semicolons or by commas; add a header"),
        ("a,b\nc,d,e\n", "line 2 has 3 cell"),
        ("source,target\nc,d,e\n", "line 2 has 3 cell"),
        ("source,target,note\nc,,e\n", "line 2 has 2 cell.* in their columns"),
        ("en,de,fr\na,b,c\n", "line 1 has 3 cell"),
        ("a;b\nc;\n", "line 2 has 1 cell"),
        ("a b\n", "line 1 has 1 cell"),
        ('a,b\n"c,d\ne,f\n', "line 2 is badly quoted"),
        ("a,b\n\na,c\n", "'a' as 'b' on line 1, and as 'c' on line 3"),
        ("source,target\n", "no terms"),
        ("", "no terms"),
    ],
)
def test_what_is_refused(read, data, message):
    with pytest.raises(ValueError, match=message):
        read(data)


def test_the_command_applies_it(tiny_folder, tmp_path):
    (tmp_path / "terms").write_text("source,target\nw7,w40 w41\n")
    flags = "--raw", "--glossary", str(tmp_path / "terms")
    with_term, without = translated(tiny_folder, "w7\nw8", tmp_path, *flags)
    assert "w40 w41" in with_term
    assert [without] == translated(tiny_folder, "w8", tmp_path)
