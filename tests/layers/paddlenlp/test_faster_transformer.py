"""FasterTransformer, InferTransformerDecoding and TransformerGenerator against PaddleNLP."""

import numpy as np
import paddle
import pytest

import paddle_fast as pf
from tests.support import reference, tiny
from tests.support.paddlenlp_models import (
    STATE,
    OwnEncoder,
    blank,
    faster_transformer,
    generator,
    hypotheses,
)
from tests.support.tiny_reference import REFERENCE, reference_v2

STRATEGIES = {"v1": "beam_search", "v2": "beam_search_v2"}


def expected_hypotheses(name):
    """v2's lower beams depend on PaddleNLP's batch, so they come from its rule for one sentence."""
    case = tiny.CASES["beam"][name]
    if name.startswith("v1"):
        return case["hypotheses"]
    alone = [[made for made, _ in row] for row in reference_v2(name)]
    assert [row[0] for row in alone] == [row[0] for row in case["hypotheses"]]
    # A beam that was still live when its sentence stopped is filled out with EOS too.
    longest = max(len(made) for row in alone for made in row)
    return [[tiny.until_eos([*made, tiny.EOS][:longest]) for made in row] for row in alone]


@pytest.mark.parametrize("name", tiny.CASES["beam"])
def test_every_case_through_every_class(name):
    case, expected = tiny.CASES["beam"][name], expected_hypotheses(name)
    options = dict(case["kwargs"])
    version, beams = options.pop("beam_search_version"), options["beam_size"]
    options["max_out_len"] += name == "v1_beam4_truncated"  # PaddleNLP makes one token too many.
    inputs = [paddle.to_tensor(tiny.SOURCES)]
    if "trg_word" in case:
        inputs.append(paddle.to_tensor(case["trg_word"], "int32"))

    for model in [
        faster_transformer(decoding_strategy=STRATEGIES[version], **options),
        OwnEncoder(decoding_strategy=STRATEGIES[version], **options),
        generator(beam_search_version=version, **options),
    ]:
        ids = model(*inputs).numpy()
        assert ids.dtype == np.int32
        assert ids.shape[1:] == (16, beams if version == "v1" else 2 * beams)
        assert hypotheses(ids[:, :, :beams]) == expected
        assert (ids[:, :, beams:] == tiny.EOS).all()

    pure = generator(beam_search_version=version, use_ft=False, output_time_major=False, **options)
    ids = pure(*inputs).numpy()
    assert ids.dtype == case["dtype"]
    if version == "v1":
        np.testing.assert_array_equal(ids, case["ids"])
    else:
        assert (ids[:, 0] == 0).all()
        assert hypotheses(ids[:, 1:].transpose(1, 0, 2)) == expected


@pytest.mark.parametrize("make", [faster_transformer, OwnEncoder])
def test_top_1_sampling_is_greedy(make):
    ids = make(decoding_strategy="topk_sampling")(paddle.to_tensor(tiny.SOURCES)).numpy()
    assert [tiny.until_eos(made) for made in ids.T] == tiny.GREEDY


@pytest.mark.parametrize("make", [faster_transformer, OwnEncoder])
@pytest.mark.parametrize(("topk", "topp"), [(5, 0.0), (0, 0.9), (0, 1.0)])
def test_sampling_after_a_forced_prefix(make, topk, topp):
    model = make(decoding_strategy="sampling", topk=topk, topp=topp, max_out_len=3)
    source, prefix, rows = tiny.ROWS[3], [20, 30], 4000
    inputs = paddle.to_tensor([source] * rows), paddle.to_tensor([prefix] * rows)
    paddle.seed(3)
    ids = model(*inputs).numpy()
    assert (prefix == ids[:2].T).all()
    logits = REFERENCE.log_probabilities(REFERENCE.encode(source), prefix)[-1]
    expected = reference.kept_distribution(logits, 1, topk, topp or 1)
    assert np.count_nonzero(expected) > 2
    assert reference.chi_square_is_plausible(np.bincount(ids[2], minlength=60), expected)


def test_sampling_follows_paddles_seed():
    model = faster_transformer(decoding_strategy="topp_sampling", topk=0, topp=0.95)
    draws = []
    for _ in range(2):
        paddle.seed(1)
        draws += [model(paddle.to_tensor(tiny.SOURCES)).tolist() for _ in range(2)]
    assert draws[:2] == draws[2:] and draws[0] != draws[1]


@pytest.mark.parametrize("rate", [-2.0, 0.7])
def test_diversity_rate_adds_to_a_sibling_by_its_rank(rate):
    def search(source):
        memory, beams = REFERENCE.encode(source), [([], 0.0)]
        for _ in range(3):
            candidates = []
            for made, total in beams:
                scores = REFERENCE.log_probabilities(memory, made)[-1]
                ranked = [] if tiny.EOS in made else np.argsort(-scores)[:3]
                candidates += [
                    (rate * r, [*made, t], total + scores[t]) for r, t in enumerate(ranked)
                ]
                candidates += [(0, made, total)] * (tiny.EOS in made)
            beams = [o[1:] for o in sorted(candidates, key=lambda o: -o[0] - o[2])[:3]]
        return sorted(made for made, _ in beams)

    def found(**options):
        ids = faster_transformer(beam_size=3, max_out_len=3, **options)(sources).numpy()
        return list(map(sorted, hypotheses(ids)))

    sources = paddle.to_tensor(tiny.SOURCES)
    assert found(diversity_rate=rate) == list(map(search, tiny.ROWS)) != found()


def test_post_norm_gelu_generator_with_its_own_pad_id():
    paddle.seed(0)
    model = pf.TransformerGenerator(
        *(30, 37, 20, 1, 2, 3, 24, 33, 0.1, False, 0, 1, 2, 1, 6, "gelu", False)
    )
    model.eval()
    inner, made = model.transformer, [0, 9]

    def embed(side, ids):
        words = getattr(inner, f"{side}_word_embedding")(paddle.to_tensor([ids]))
        return words + getattr(inner, f"{side}_pos_embedding")(paddle.arange(len(ids)))

    while len(made) < 7 and made[-1] != 1:
        causal = paddle.to_tensor(np.tri(len(made), dtype=bool))
        hidden = inner.transformer(embed("src", [5, 0, 7, 1]), embed("trg", made), None, causal)
        made.append(int(inner.linear(hidden)[0, -1].argmax()))
    ids = model(paddle.to_tensor([[5, 0, 7, 1, 2, 2]]), paddle.to_tensor([[9, 2]]))
    assert ids.numpy()[:, 0, 0].tolist() == made[1:]


def test_bias_of_the_linear_layer_is_used_and_never_stale():
    model, sources = OwnEncoder(beam_size=1, max_out_len=4), paddle.to_tensor(tiny.SOURCES)
    model(sources)
    model.linear.bias.set_value(np.linspace(0, 6000, 60, dtype="float32"))
    assert (model(sources).numpy() == 59).all()
    assert not model.decoding.state_dict()


@pytest.mark.parametrize(
    ("options", "halved"),
    [
        ({"use_fp16_decoding": True}, ("transformer.", "trg_word", "src_word")),
        ({"enable_fast_encoder": True, "use_fp16_encoder": True}, ("transformer.encoder",)),
    ],
)
def test_float16_options_round_their_own_matrices(options, halved):
    def decodes(name):
        model = faster_transformer(**options)
        weight = model.state_dict()[name]
        weight.set_value(weight.numpy() * 1e7)
        try:
            return model(paddle.to_tensor(tiny.SOURCES)) is not None
        except ValueError as error:
            assert "too large for float16" in str(error)
            return False

    for side in ("encoder", "decoder"):
        name = f"transformer.{side}.layers.0.linear1.weight"
        assert decodes(name) != name.startswith(halved)
    ids = faster_transformer(beam_size=1, **options)(paddle.to_tensor(tiny.SOURCES[:2])).numpy()
    assert [row[0] for row in hypotheses(ids)] == tiny.GREEDY[:2]


def test_load_changes_neither_the_dict_nor_the_bos_row():
    model, state = blank(pf.FasterTransformer), paddle.load(str(tiny.CHECKPOINT))
    model.load(state_dict=state)
    assert list(state) == list(STATE) == list(model.state_dict())
    for name, value in model.state_dict().items():
        np.testing.assert_array_equal(value.numpy(), STATE[name])
    ids = pf.enable_fast_encoder(model)(paddle.to_tensor(tiny.SOURCES)).numpy()
    assert hypotheses(ids) == tiny.HYPOTHESES
    with pytest.raises(ValueError, match="or a state_dict"):
        model.load()


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (faster_transformer, {"decoding_strategy": "beam_search_v3"}, "it must be one of"),
        (faster_transformer, {"decoding_strategy": "topp_sampling", "topp": 0.5}, "needs topk=0"),
        (OwnEncoder, {"decoding_strategy": "topk_sampling", "topk": 0}, "exactly one must be 0"),
        (OwnEncoder, {"decoding_strategy": "sampling", "topk": 0, "topp": 2}, "topp is 2"),
        (OwnEncoder, {"eos_id": 60}, "eos_id is 60"),
        (generator, {"beam_search_version": "v3"}, "beam_search_version is 'v3'"),
        (generator, {"activation": "tanh"}, "activation is 'tanh'"),
    ],
)
def test_bad_setting_is_named(make, options, message):
    with pytest.raises(ValueError, match=message):
        make(**options)
