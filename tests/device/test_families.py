"""Each family that `load` reads, on the CUDA back end, against the library that saved it.

The families' own tests hold the default precision to float32's bounds, which only the CPU meets.
"""

import numpy as np
import pytest

import paddle_fast as pf

pytest.importorskip("transformers")

import torch

from tests.support import decoders, image_prompts, recorded
from tests.support.encoder_decoders import BART_CLASSES, SWITCH, save_bart, save_t5
from tests.support.hugging_face import assert_same_generation, target_scores

# The long one goes to cuBLAS.
SOURCES = [[5, 9, 3, 2], [2], [7, 7, *range(3, 30), 2]]
EXPERTS = {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "num_decoder_layers": 2}
FAMILIES = ["t5", "mt5", "switch", "gpt2", *BART_CLASSES, *decoders.FAMILIES]


def saved(family, folder):
    if family in decoders.FAMILIES:
        return decoders.save(family, folder)
    if family == "gpt2":
        return decoders.save_gpt2(folder)
    if family in BART_CLASSES:
        return save_bart(folder, family)
    settings = {"t5": {}, "mt5": {"own_head": True, "family": "MT5"}, "switch": EXPERTS | SWITCH}
    return save_t5(folder, **settings[family])


@pytest.mark.parametrize("family", FAMILIES)
def test_float32_gives_the_same_ids(family, tmp_path):
    theirs, ours = saved(family, tmp_path), pf.load(tmp_path, "float32")
    for beams in (1, 3):
        assert_same_generation(ours, theirs, SOURCES, num_beams=beams, max_new_tokens=10)


@pytest.mark.parametrize("case", recorded.CASES)
def test_folder_of_paddles_libraries_and_its_export(case, tmp_path):
    (inputs, searches), ours = recorded.read(case), pf.load(recorded.FOLDER / case, "float32")
    recorded.assert_generates(ours, inputs, *searches[1])
    recorded.assert_exports(ours, inputs, *searches[2], tmp_path)


def test_prompts_of_embeddings(tmp_path):
    theirs, (embeds, mask, positions) = image_prompts.save(tmp_path), image_prompts.prompts()
    inputs = {"inputs_embeds": embeds, "attention_mask": mask, "position_ids": positions}
    made = pf.load(tmp_path, "float32").generate(**inputs, max_new_tokens=4)
    image_prompts.assert_greedy(theirs, made.sequences)


@pytest.mark.parametrize("family", FAMILIES)
def test_default_precision_errs_about_as_little_as_transformers_in_float16(family, tmp_path):
    theirs, target = saved(family, tmp_path), [*range(4, 24)]
    expected, halved = (
        target_scores(theirs.to(dtype), SOURCES[2], target)
        for dtype in (torch.float32, torch.float16)
    )
    found = pf.load(tmp_path).score([SOURCES[2]], [target])[0]
    assert np.abs(found - expected).mean() < 3 * np.abs(halved - expected).mean()


@pytest.mark.parametrize("family", decoders.FAMILIES)
def test_own_loop(family, tmp_path):
    ids = decoders.tokens(2, 22)
    expected, ours = decoders.logits(saved(family, tmp_path), ids), pf.load(tmp_path, "float32")
    ours.setup_caches(2, max_seq_len=22)
    for places in np.split(np.arange(22), [20, 21]):
        decoders.assert_close(ours(ids[:, places], input_pos=places), expected[:, places])
