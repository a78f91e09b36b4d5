"""The trained toy model in tests/data, and PaddleNLP's outputs for it."""

import json
import shutil
from pathlib import Path

import numpy as np
import yaml

FOLDER = Path(__file__).parent / "data" / "tiny-transformer"
CHECKPOINT = FOLDER / "model.pdparams"
CASES = json.loads((FOLDER / "cases.json").read_text())
ARGUMENTS = CASES["model_args"]
SOURCES = np.array(CASES["src_word"], np.int64)
ROWS = [row[:n] for row, n in zip(CASES["src_word"], CASES["src_lengths"], strict=True)]
EOS = 1
WORDS = ["<s>", "<e>", "<unk>", *(f"w{i}" for i in range(3, 59)), "größe@@"]


def write_folder(folder, **settings):
    """A PaddleNLP folder around the checkpoint."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(CHECKPOINT, folder / "transformer.pdparams")
    sizes = {"max_length": 64, "d_model": 64, "d_inner_hid": 128, "n_head": 4, "n_layer": 2}
    values = {**sizes, "beam_size": 4, "max_out_len": 24, **settings}
    (folder / "transformer.yaml").write_text(yaml.safe_dump(values))
    (folder / "vocab.txt").write_text("\n".join(WORDS) + "\n", encoding="utf-8")
    return folder


def until_eos(ids):
    ids = [int(token) for token in ids]
    return ids[: ids.index(EOS) + 1] if EOS in ids else ids


def text(ids):
    return " ".join(WORDS[token] for token in ids if token > EOS)
