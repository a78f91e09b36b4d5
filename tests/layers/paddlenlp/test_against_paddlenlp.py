"""PaddleNLP's plain-Paddle classes as a live reference. `make test-paddle2` installs them."""

import zlib  # noqa: F401  (PaddleNLP crashes unless it is loaded first)

import numpy as np
import paddle
import pytest

import paddle_fast as pf
from tests.support import stacks, tiny
from tests.support.paddlenlp_models import hypotheses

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
    ours = pf.InferTransformerModel(**arguments, max_out_len=limit, output_time_major=True)
    ours.load_dict(theirs.state_dict())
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


@pytest.mark.parametrize(
    "arguments",
    [
        {"max_len": 7, "alpha": 1.2},
        {"beam_size": 2},
        {"max_len": 7, "trg_word": [[5, 0, 6]], "trg_length": [2]},
    ],
    ids=str,
)
def test_beam_search_v2_method(arguments):
    theirs, ours = pair({}, beam_search_version="v2", beam_size=3)
    given = {k: paddle.to_tensor(v) if isinstance(v, list) else v for k, v in arguments.items()}
    source = sources(0)[:1]
    stacks.assert_close(*(model.beam_search_v2(source, **given) for model in (ours, theirs)))


def test_attributes_position_table_and_their_own_embeddings():
    theirs, ours = pair({}, beam_search_version="v2", beam_size=3)
    public = {k: v for k, v in vars(theirs).items() if isinstance(v, int | float | str)}
    public = {k: v for k, v in public.items() if k != "training" and not k.startswith("_")}
    assert len(public) > 10
    assert {name: getattr(ours, name) for name in public} == public
    hidden = paddle.randn([2, 40])
    stacks.assert_close(ours.linear(hidden), theirs.linear(hidden))
    tables = (module.position_encoding_init(9, 7, "float64") for module in (pf, nlp))
    stacks.assert_close(*tables, 1e-12)
    expected = ours(sources(0))
    ours.src_word_embedding = ours.trg_word_embedding = theirs.src_word_embedding
    ours.src_pos_embedding = theirs.src_pos_embedding
    stacks.assert_close(ours(sources(0)), expected, 0)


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


@pytest.mark.parametrize("tied", [False, True])
def test_llama_with_square_matrices(tmp_path, tied):
    sizes = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size"], 24)
    config = nlp.LlamaConfig(
        **sizes, num_hidden_layers=1, num_attention_heads=4, tie_word_embeddings=tied
    )
    theirs = nlp.LlamaForCausalLM(config)
    stacks.randomise(theirs, 4)
    theirs.eval()
    theirs.save_pretrained(str(tmp_path), safe_serialization=True)
    ids = paddle.to_tensor([[5, 9, 17, 3]])
    np.testing.assert_allclose(pf.load(tmp_path)(ids).numpy(), theirs(ids)[0].numpy(), atol=1e-4)
