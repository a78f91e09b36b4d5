"""PaddleNLP's plain-Paddle classes as a live reference. `make test-paddle2` installs them."""

import zlib  # noqa: F401  (PaddleNLP crashes unless it is loaded first)

import numpy as np
import paddle
import pytest

import paddle_fast as pf

from . import stacks, tiny
from .test_faster_transformer import hypotheses

nlp = pytest.importorskip("paddlenlp.transformers")

MODELS = [
    {},
    {"weight_sharing": False, "trg_vocab_size": 23, "pad_id": 2},
    {"activation": "gelu", "normalize_before": False, "bos_id": 3},
]


def pair(settings, **search):
    """Theirs, with random weights, and ours with those weights and its layout."""
    sizes = {"src_vocab_size": 17, "trg_vocab_size": 17, "num_encoder_layers": 1, "d_model": 40}
    arguments = {**tiny.ARGUMENTS, **sizes, **settings, **search}
    theirs = nlp.InferTransformerModel(**arguments, max_out_len=9, output_time_major=True)
    stacks.randomise(theirs, 4)
    limit = 9 + (search["beam_search_version"] == "v1")  # Their v1 makes one token too many.
    ours = pf.TransformerGenerator(**arguments, max_out_len=limit, use_ft=False)
    ours.load(state_dict=theirs.state_dict())
    return theirs, ours


def sources(pad_id):
    rng, ids = np.random.default_rng(0), np.full((5, 8), pad_id)
    for row, length in zip(ids, [7, 0, 3, 5, 1], strict=True):
        row[: length + 1] = [*rng.integers(4, 17, length), tiny.EOS]
    return paddle.to_tensor(ids)


@pytest.mark.parametrize("settings", MODELS, ids=str)
@pytest.mark.parametrize("forced", [False, True])
def test_v1(settings, forced):
    theirs, ours = pair(settings, beam_search_version="v1", beam_size=3)
    inputs, pad = [sources(theirs.pad_id)], theirs.pad_id
    if forced:
        inputs.append(paddle.to_tensor([[5, 6], [pad, pad], [7, pad], [9, 9], [8, pad]]))
    stacks.assert_close(ours(*inputs), theirs(*inputs), 0)


@pytest.mark.parametrize("settings", MODELS, ids=str)
@pytest.mark.parametrize("search", [{}, {"alpha": 1.5, "rel_len": True}], ids=str)
def test_v2_sentence_by_sentence(settings, search):
    theirs, ours = pair(settings, beam_search_version="v2", beam_size=3, **search)
    batch = sources(theirs.pad_id)
    found = hypotheses(ours(batch).numpy())
    for i, row in enumerate(found):
        (expected,) = hypotheses(theirs(batch[i : i + 1]).numpy())
        # A beam that was live when its sentence stopped is filled out with EOS in a batch.
        assert [made[: len(own)] for made, own in zip(row, expected, strict=True)] == expected
        assert all(made[len(own) :] in ([], [1]) for made, own in zip(row, expected, strict=True))


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_swap_inside_their_own_search(version):
    model = nlp.InferTransformerModel(**tiny.ARGUMENTS, max_out_len=24, beam_search_version=version)
    model.set_state_dict(paddle.load(str(tiny.CHECKPOINT)))
    model.eval()
    ids = pf.accelerate(model)(paddle.to_tensor(tiny.SOURCES))
    assert ids.tolist() == tiny.CASES["beam"][f"{version}_beam4"]["ids"]


def test_fast_encoder_inside_their_bert():
    sizes = {"hidden_size": 24, "num_attention_heads": 3, "intermediate_size": 37}
    model = nlp.BertModel(nlp.BertConfig(vocab_size=17, num_hidden_layers=2, **sizes))
    expected = stacks.randomise(model, 0)(sources(0))
    assert type(pf.enable_fast_encoder(model).encoder) is not paddle.nn.TransformerEncoder
    stacks.assert_close(model(sources(0)), expected)
