"""Model.translate on t5-small, against transformers' translations of the plain sentences."""

import pytest
import transformers

import paddle_fast as pf
from paddle_fast.generation import _assembly, _problems
from tests.support import text_folders
from tests.support.vocabularies import write

T5, GERMAN = "google-t5/t5-small", "translate English to German: "
SENTENCES = ["The house is wonderful.", "We bought a red car.", "Thank you!"]


@pytest.fixture(scope="module")
def t5():
    return pf.load(T5)


@pytest.fixture(scope="module")
def reference():
    model = transformers.T5ForConditionalGeneration.from_pretrained(T5)
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)

    def translate(*texts, prefix=GERMAN):
        inputs = tokenizer([prefix + text for text in texts], padding=True, return_tensors="pt")
        made = model.generate(**inputs, max_new_tokens=80)
        return tokenizer.batch_decode(made, skip_special_tokens=True)

    return translate


def one(model, text, **options):
    (result,) = model.translate(text, **options)
    return result.text, result.problems


def said(*problems):
    return list(map(_problems.said, problems))


def test_layout_is_kept(t5, reference):
    layout = "\t{}  {}\r\n\n  2. <p>{}</p> 🍕 "
    assert one(t5, layout.format(*SENTENCES)) == (layout.format(*reference(*SENTENCES)), [])
    whole = " ".join(SENTENCES)
    assert one(t5, whole, split="none")[0] == reference(whole)[0]
    copied = ["", "  ", "42", "🍕", "http://a.b/c"]
    assert t5.translate(copied) == [pf.Translation([text], [0], [], 0) for text in copied]
    assert t5.translate([]) == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Hello {user}, you have %d messages.", "Hallo {user}, Sie haben %d Nachrichten."),
        (
            "My <b>brother</b> lives in Łódź.",
            "Mein <b>Bruder</b> lebt in Łódź.",
        ),
        (
            "You can <b>save</b> the file <i>later</i>.",
            "Sie können die Datei <i>später</i> <b>speichern</b>.",
        ),
        ("I love pizza 🍕 and my cat 🐈.", "Ich liebe Pizza 🍕 und meine Katze 🐈."),
        ("The&nbsp;house is&nbsp;red.", "Das&nbsp;Haus ist&nbsp;rot."),
        ("The room has 30 m²…", "Das Zimmer hat 30 m²…"),
    ],
)
def test_spans_go_to_their_words(t5, text, expected):
    assert one(t5, text) == (expected, [])


def test_a_lost_stand_in_is_forced_by_the_search_and_else_put_back(t5, reference):
    assert "QX" not in reference("Thank QX you very much!")[0]
    found, problems = one(t5, "Thank {x} you very much!")
    forced = {"num_beams": 4, "force_words_ids": [t5.encode("QX")]}
    (searched,) = t5.generate(GERMAN + "Thank QX you very much!", **forced).texts[0]
    assert (found, problems) == (searched.replace("QX", "{x}"), said(_problems.FORCED))
    found, problems = one(t5, "Please call {x} today.", bad_words_ids=[t5.encode("Q")])
    assert (found.count("{x}"), problems) == (1, said(_problems.FORCED))


def test_a_short_result_is_tried_again_in_halves(t5, reference):
    halves = (
        "Pub sales up as heatwave hits, survey finds;",
        "The singer says she was 'furious' when her tour was called off.",
    )
    assert "Pub" not in reference(" ".join(halves))[0]
    assert one(t5, " ".join(halves)) == (" ".join(reference(*halves)), [])


def test_problems(t5):
    text = "Egypt is a large country with a long history."
    assert one(t5, text)[1] == said(_problems.UNKNOWN)
    found, problems = one(t5, text, avoid_unknown=True)
    assert ("\ufffd" in found, problems) == (False, [])
    assert one(t5, SENTENCES[0], max_new_tokens=3)[1] == said(_problems.CUT)
    assert one(t5, f"It is so: {text}", stop_strings=":")[1] == said(_problems.SHORT)
    assert one(t5, "这是一个句子。") == ("这是一个句子。", said(_problems.UNREAD))
    assert one(t5, f"{SENTENCES[0]} 这是一个很长的句子。")[1] == said(_problems.UNREAD)
    glossary = {"house": "Einfamilienhaus mit Garten"}
    assert said(_problems.TERM)[0] in one(t5, SENTENCES[0], glossary=glossary, max_new_tokens=4)[1]


def test_glossary(t5, reference):
    glossary = {"house": "Gebäude", "red car": "roten Wagen", "Egypt": "Ägypten", "hank": "y"}
    found = t5.translate([*SENTENCES, "We fly to Egypt."], glossary=glossary)
    assert [each.problems for each in found] == [[]] * 4
    assert found[0].text == reference(SENTENCES[0])[0].replace("Haus", "Gebäude")
    assert "roten Wagen" in found[1].text
    assert found[2].text == reference(SENTENCES[2])[0]
    assert "Ägypten" in found[3].text


def test_an_unlikely_term_replaces_its_word(t5):
    glossary = {"mouse": "Zeigegerät", "car": "Auto", "carpet": "Autoteppich"}
    mouse, car = t5.translate(
        ["Use the mouse.", "The car is red and the carpet is blue."], glossary=glossary
    )
    assert mouse.text == "Benutzen Sie das Zeigegerät."
    assert (car.text.count("Auto"), "Teppich" in car.text) == (2, False)


def test_n_best_joins_the_sentences_hypotheses(t5):
    options = {"num_beams": 3, "num_return_sequences": 2}
    (found,) = t5.translate(" ".join(SENTENCES[:2]), **options)
    parts = t5.generate([GERMAN + s for s in SENTENCES[:2]], **options)
    assert found.texts == [" ".join(texts) for texts in zip(*parts.texts, strict=True)]
    assert found.scores == pytest.approx([sum(each) for each in zip(*parts.scores, strict=True)])


def test_sentences_sample_apart_and_whatever_runs_with_them(t5, monkeypatch):
    options = {"do_sample": True, "temperature": 2.0, "seed": 3, "max_new_tokens": 6}
    texts = ["Hello.\tHello.", *SENTENCES]
    found = t5.translate(texts, **options)
    assert len(set(found[0].text.split("\t"))) == 2
    monkeypatch.setattr(pf.generation._model, "LINES_AT_ONCE", 1)
    assert t5.translate(texts, **options) == found


def test_languages_and_prefixes(t5, reference):
    prefix = "translate English to French: "
    (french,) = reference(SENTENCES[0], prefix=prefix)
    assert t5.translate(SENTENCES[0], "fr", "en")[0].text == french
    assert one(t5, SENTENCES[0], prefix=prefix)[0] == french
    assert one(t5, prefix + SENTENCES[0], target_language="none")[0] == french


def test_marian_takes_its_own_codes(tmp_path):
    text_folders.save_model(tmp_path, "marian")
    text_folders.marian_pieces(tmp_path)
    write(tmp_path, tokenizer_config={"source_lang": "en", "target_lang": "gem"})
    pf.export(model := pf.load(tmp_path), tmp_path / "exported")
    options = {"max_new_tokens": 4}
    (scores,) = model.generate(">>de<< the house", **options).scores
    for each in (model, pf.load(tmp_path / "exported")):
        assert each.translate("the house", "de", "en", **options)[0].scores == scores
        assert each.translate(">>de<< the house\tthe house", **options)[0].score == 2 * scores[0]
        with pytest.raises(ValueError, match="is 'fr'; it must be one of de"):
            each.translate("the house", "fr")
        with pytest.raises(ValueError, match="is 'fr'; it must be one of en"):
            each.translate("the house", source_language="fr")


def test_chinese_sentences_gain_a_space_only_in_a_script_that_has_spaces():
    assert _assembly._spaced("One.", "Two.") == " "
    assert _assembly._spaced("一。", "二。") == _assembly._spaced("", "Two.") == ""


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["a", 5], {}, r"texts\[1\] is 5; it must be a string"),
        ("a\ud800", {}, r"texts\[0\] is not valid Unicode"),
        ("a", {"target_language": "es"}, "is 'es'; it must be one of de, fr, ro, none"),
        ("a", {"source_language": "de"}, "is 'de'; it must be one of en"),
        ("a", {"target_language": "fr", "prefix": "b"}, "give one of them"),
        ("a", {"split": "words"}, "split is 'words'"),
        ("a", {"glossary": ["a", "b"]}, "it must map terms to terms"),
        ("a", {"glossary": {"a": " "}}, "neither term may be blank"),
        ("a", {"glossary": {"a": "b"}, "num_beams": 1}, "a glossary needs num_beams above 1"),
        ("a", {"glossary": {"a": "b"}, "do_sample": True}, "and no sampling"),
        ("a", {"max_new_tokens": [5]}, "max_new_tokens differs by row"),
        ("a", {"prefix_ids": [[5]]}, "prefix_ids differs by row"),
        ("", {"beam_size": 4}, "num_beams"),
    ],
)
def test_what_is_refused(t5, texts, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        t5.translate(texts, **options)
