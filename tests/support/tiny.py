"""The trained toy model in tests/data, and PaddleNLP's outputs for it."""

import json
import shutil

import numpy as np
import yaml

from tests.support import DATA

FOLDER = DATA / "tiny-transformer"
CHECKPOINT = FOLDER / "model.pdparams"
CASES = json.loads((FOLDER / "cases.json").read_text())
ARGUMENTS = CASES["model_args"]
SOURCES = np.array(CASES["src_word"], np.int64)
ROWS = [row[:n] for row, n in zip(CASES["src_word"], CASES["src_lengths"], strict=True)]
# PaddleNLP's outputs: greedy, all four hypotheses at beam 4, and a list of only the best of them.
GREEDY = CASES["greedy"]["ids"]
HYPOTHESES, SCORES = (CASES["beam"]["v1_beam4"][key] for key in ("hypotheses", "scores"))
BEST = [row[:1] for row in HYPOTHESES]
EOS = 1
WORDS = ["<s>", "<e>", "<unk>", *(f"w{i}" for i in range(3, 59)), "größe@@"]


def write_folder(folder, **settings):
    """Writes a PaddleNLP folder that holds the checkpoint."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(CHECKPOINT, folder / "transformer.pdparams")
    sizes = {"max_length": 64, "d_model": 64, "d_inner_hid": 128, "n_head": 4, "n_layer": 2}
    values = {**sizes, "beam_size": 4, "max_out_len": 24, **settings}
    (folder / "transformer.yaml").write_text(yaml.safe_dump(values))
    (folder / "vocab.txt").write_text("\n".join(WORDS) + "\n", encoding="utf-8")
    return folder


def write_run(folder, **settings):
    """Writes what PaddleNLP's train.py leaves, and returns the YAML's and vocabulary's paths."""
    training = {
        **{"init_from_params": "./trained_models/step_final/", "init_from_checkpoint": ""},
        **{"special_token": ["<s>", "<e>", "<unk>"], "bos_idx": 0, "eos_idx": 1, "unk_idx": 2},
        **{"random_seed": "None", "max_iter": "None", "batch_size": 4096, "beta1": 0.9},
        **{"pad_factor": 1, "pad_seq": 1, "trg_vocab_size": 10000, "weight_sharing": True},
    }
    final = write_folder(folder / "trained_models/step_final", **{**training, **settings})
    (final / "transformer.pdopt").touch()
    (folder / "configs").mkdir()
    config = (final / "transformer.yaml").rename(folder / "configs/transformer.base.yaml")
    return config, (final / "vocab.txt").rename(folder / "vocab_all.bpe.60")


def until_eos(ids):
    ids = [int(token) for token in ids]
    return ids[: ids.index(EOS) + 1] if EOS in ids else ids


def text(ids):
    return " ".join(WORDS[token] for token in ids if token > EOS)


# The sources as text, and PaddleNLP's best translation of each at beam 4.
LINES = [text(row) for row in ROWS]
TRANSLATIONS = [text(row[0]) for row in HYPOTHESES]
# A job for the command that is long enough to interrupt, and has a blank line.
JOB_LINES, JOB_TRANSLATIONS = [*LINES, "", *LINES], [*TRANSLATIONS, "", *TRANSLATIONS]
