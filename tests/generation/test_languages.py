"""Language codes for NLLB, M2M100 and mBART, against transformers."""

import numpy as np
import pytest
import torch
import transformers

import paddle_fast as pf
from paddle_fast.cli._main import main
from tests.support import SENTENCES
from tests.support import vocabularies as v
from tests.support.decoders import edit_config
from tests.support.encoder_decoders import save_bart
from tests.support.hugging_face import expected_outputs

TEXTS = [" ".join(SENTENCES[0].split()[:4]), v.CHINESE[2]]
NLLB = {"additional_special_tokens": ["deu_Latn", "eng_Latn", "zho_Hans"]}
# For each tokenizer: its family, and the codes of English, Chinese and German.
KINDS = {
    "NllbTokenizer": ("m2m_100", "eng_Latn", "zho_Hans", "deu_Latn"),
    "M2M100Tokenizer": ("m2m_100", "en", "zh", "de"),
    "MBart50Tokenizer": ("mbart", "en_XX", "zh_CN", "de_DE"),
    "MBartTokenizer": ("mbart", "en_XX", "zh_CN", "de_DE"),
}


def saved(folder, kind):
    theirs = save_bart(folder, KINDS[kind][0], vocab_size=320)
    theirs.generation_config.update(
        forced_bos_token_id=None, num_beams=2, max_length=10, min_length=0
    )
    theirs.save_pretrained(folder)
    bpe = {} if "MBart" in kind else {"model_type": "bpe", "size": 200}
    words = v.bilingual_pieces(folder / "sentencepiece.bpe.model", **bpe)
    v.write(folder, tokenizer_config={"tokenizer_class": kind} | (NLLB if "Nllb" in kind else {}))
    if "M2M" in kind:
        names = ["<s>", "<pad>", "</s>", "<unk>", *words[3:]]
        v.write(folder, vocab={name: i for i, name in enumerate(names)})
    return theirs, transformers.AutoTokenizer.from_pretrained(folder)


def translation(theirs, tokenizer, text, source, target):
    """Returns the source's ids, the start token, and the output's ids."""
    tokenizer.src_lang = source
    is_m2m = isinstance(tokenizer, transformers.M2M100Tokenizer)
    code = tokenizer.get_lang_id(target) if is_m2m else tokenizer.convert_tokens_to_ids(target)
    starts = isinstance(tokenizer, transformers.MBartTokenizer)
    option = "decoder_start_token_id" if starts else "forced_bos_token_id"
    ids = tokenizer(text).input_ids
    return ids, code if starts else 2, expected_outputs(theirs, ids, **{option: code})[0]


@pytest.mark.parametrize("kind", KINDS)
def test_by_call_by_row_in_an_export_and_in_the_command(tmp_path, kind):
    (theirs, tokenizer), (_, english, chinese, german) = saved(tmp_path, kind), KINDS[kind]
    ours, pairs = pf.load(tmp_path), {"source_language": [english, chinese]}
    pairs["target_language"] = [german, english]
    rows = [
        translation(theirs, tokenizer, *row) for row in zip(TEXTS, *pairs.values(), strict=True)
    ]
    made = ours.generate(TEXTS, **pairs)
    assert made.sequences == [ids for _, _, ids in rows]

    source, start, (expected,) = rows[1]
    one = {"source_language": chinese, "target_language": english}
    assert ours.generate(TEXTS[1], **one).sequences == [[expected]]
    with torch.no_grad():
        shifted = torch.tensor([[start, *expected[:-1]]])
        logits = theirs(torch.tensor([source]), decoder_input_ids=shifted).logits[0]
    scores = logits.log_softmax(-1)[range(len(expected)), expected]
    np.testing.assert_allclose(ours.score(TEXTS[1], [expected], **one), [scores], atol=1e-4)

    pf.export(ours, tmp_path / "out", **one)
    assert pf.load(tmp_path / "out").generate(TEXTS[1]).sequences == [[expected]]

    (tmp_path / "in").write_text(TEXTS[1], "utf-8")
    files = ["--input", str(tmp_path / "in"), "--output", str(tmp_path / "written")]
    main(["translate", str(tmp_path), *files, "--from", chinese, "--to", english])
    assert (tmp_path / "written").read_text("utf-8") == f"{made.texts[1][0]}\n"


@pytest.mark.parametrize("kind", ["NllbTokenizer", "MBartTokenizer"])
def test_the_tokenizers_languages_are_the_defaults(tmp_path, kind):
    (theirs, tokenizer), (_, _, chinese, german) = saved(tmp_path, kind), KINDS[kind]
    edit_config(tmp_path, file="tokenizer_config.json", src_lang=chinese, tgt_lang=german)
    expected = translation(theirs, tokenizer, TEXTS[1], chinese, german)[2]
    assert pf.load(tmp_path).generate(TEXTS[1]).sequences == [expected]


def test_export_that_forces_no_language_forces_none_when_loaded(tmp_path):
    theirs, _ = saved(tmp_path, "NllbTokenizer")
    edit_config(tmp_path, file="tokenizer_config.json", tgt_lang="deu_Latn")
    pf.export(pf.load(tmp_path), tmp_path / "out", forced_bos_token_id=None)
    expected, _ = expected_outputs(theirs, [5, 9, 7, 2], forced_bos_token_id=None)
    assert pf.load(tmp_path / "out").generate([5, 9, 7, 2]).sequences == [expected]


def test_what_is_refused(tmp_path, capsys):
    saved(tmp_path, "NllbTokenizer")
    ours = pf.load(tmp_path)
    for inputs, keywords, message in [
        (TEXTS, {"target_language": "de"}, "target_language is 'de'; .* such as deu_Latn"),
        (TEXTS, {"source_language": ["eng_Latn"]}, "source_language has 1 entr"),
        ([[5, 2]], {"source_language": "eng_Latn"}, "goes with inputs that are texts"),
        (TEXTS, {"target_language": "deu_Latn", "forced_bos_token_id": 4}, "give one of them"),
    ]:
        with pytest.raises(ValueError, match=message):
            ours.generate(inputs, **keywords)
    with pytest.raises(ValueError, match="target_language differs by row"):
        pf.export(ours, tmp_path / "out", target_language=["deu_Latn"])
    (tmp_path / "in").write_text("A line.")
    with pytest.raises(SystemExit):
        main(["translate", str(tmp_path), "--input", str(tmp_path / "in")])
    assert "choose one with --to" in capsys.readouterr().err
    save_bart(tmp_path / "bart", "bart")
    with pytest.raises(ValueError, match="needs a tokenizer with language codes"):
        pf.load(tmp_path / "bart").generate([[5]], target_language="de")
