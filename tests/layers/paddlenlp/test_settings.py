"""The parts and attributes of PaddleNLP's classes: whatever is done to them acts or is refused."""

import copy

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_fast as pf
from tests.support import stacks, tiny
from tests.support.paddlenlp_models import (
    assert_equals_plain_paddle,
    faster_decoder,
    faster_transformer,
    generator,
    hypotheses,
)

SOURCES = paddle.to_tensor(tiny.SOURCES)
BEAMS = tiny.CASES["beam"]


def encode(model):
    kept = SOURCES != 0
    x = model.src_word_embedding(SOURCES) + model.src_pos_embedding(paddle.arange(kept.shape[1]))
    model.eval()
    return model.transformer.encoder(x, kept.unsqueeze([1, 2])), kept.astype("int32").sum(1)


def test_decoding_is_the_search_after_the_encoder():
    model = faster_transformer()
    memory, lengths = encode(model)
    ids = model.decoding(enc_output=memory, memory_seq_lens=lengths).numpy()
    assert hypotheses(ids) == tiny.HYPOTHESES
    table = model.trg_word_embedding.word_embedding.weight
    for linear in (model.linear, model.decoding_linear):
        stacks.assert_close(linear(memory), memory @ table.T)


def test_decoder_is_one_step_of_the_stack_that_the_model_has_now():
    model, rng = faster_decoder(), np.random.default_rng(0)
    plain = model.transformer.decoder = stacks.decoder(64, 4, norm=False, normalize_before=True)
    x, memory = stacks.normal(rng, 2, 1, 64), stacks.normal(rng, 2, 5, 64)
    caches = map(paddle.zeros, [[2, 0, 2, 64], [2, 0, 2, 64], [2, 2, 2, 5, 64]])
    output, *_ = model.decoder(x, memory, paddle.to_tensor([5, 5]), *caches, 0, 64, False)
    stacks.assert_close(output, plain(x, memory))
    assert (model.emb_dim, model.size_per_head, model.x, model.dropout) == (64, 16, 1, 0.1)


def test_assigned_settings_act():
    def best(ids):
        return [row[0] for row in hypotheses(ids.numpy())]

    model, other = faster_transformer(beam_size=2), generator(beam_size=2)
    model(SOURCES)
    model.beam_size = other.beam_size = 4
    for layer in (model, other, copy.deepcopy(model)):
        assert hypotheses(layer(SOURCES).numpy()) == tiny.HYPOTHESES
    other.beam_search_version, other.output_time_major = "v2", False
    expected = [row[0] for row in BEAMS["v2_beam4"]["hypotheses"]]
    assert best(other(SOURCES).transpose([1, 0, 2])) == expected
    model.decoding._max_out_len = 2
    assert (model.max_out_len, model(SOURCES).shape[0]) == (2, 2)
    model.decoding_strategy, model.max_out_len, model.topk, model.topp = "sampling", 24, 0, 1e-4
    assert best(model(SOURCES).unsqueeze(2)) == tiny.GREEDY


@pytest.mark.parametrize(
    ("make", "name", "value", "message"),
    [
        (faster_transformer, "beam_size", 0, "beam_size is 0"),
        (faster_transformer, "topk", 10, "no effect on beam search v1"),
        (faster_transformer, "num_beams", 2, "its name is 'beam_size'"),
        (faster_transformer, "beam_sise", 2, "its name is 'beam_size'"),
        (faster_transformer, "temperature", 0.5, "no setting 'temperature'"),
        (faster_transformer, "activation", "gelu", "was built with 'relu'"),
        (faster_transformer, "eos_id", 2, "was built with 1"),
        (faster_transformer, "use_fp16_decoding", True, "was built with False"),
        (generator, "topk", 10, "FasterTransformer samples"),
        (faster_decoder, "diversity_rate", 1.0, "no setting 'diversity_rate'"),
    ],
)
def test_assignment_that_cannot_act_is_refused(make, name, value, message):
    model = make()
    before = model(SOURCES)
    with pytest.raises((AttributeError, ValueError), match=message):
        setattr(model, name, value)
    stacks.assert_close(model(SOURCES), before, 0)


def test_generator_has_the_settings_of_the_model_that_it_holds():
    model = generator(output_time_major=False)
    model.transformer = faster_transformer(beam_size=2)
    model.beam_size = 3
    assert model(SOURCES).shape[::2] == [len(SOURCES), 3]


def test_subclass_keeps_its_own_attributes_and_search():
    class Wider(pf.InferTransformerModel):
        def beam_search_v2(self, src_word, beam_size, *rest):
            self._alpha, self.top_k = 1.0, 3
            return super().beam_search_v2(src_word, beam_size + 1, *rest)

    model = Wider(**tiny.ARGUMENTS, max_out_len=2, beam_search_version="v2")
    assert (model(SOURCES).shape[2], model.alpha) == (5, 0.6)


def test_setting_that_a_graph_holds_is_refused():
    model = paddle.jit.to_static(faster_transformer(), full_graph=True)
    model(SOURCES)
    model.beam_size = 4
    with pytest.raises(AttributeError, match="a static graph has been made with 4"):
        model.beam_size = 2


@pytest.mark.parametrize(
    ("kind", "keyword", "message"),
    [
        (pf.TransformerGenerator, "topk", "FasterTransformer samples"),
        (pf.TransformerGenerator, "use_rel_len", "its name is 'rel_len'"),
        (pf.InferTransformerModel, "num_heads", "its name is 'n_head'"),
        (pf.FasterTransformer, "top_k", "its name is 'topk'"),
        (pf.FasterDecoder, "beam_sise", "its name is 'beam_size'"),
        (pf.FasterDecoder, "colour", "it has src_vocab_size, "),
    ],
)
def test_unknown_keyword_gives_the_right_name(kind, keyword, message):
    with pytest.raises(TypeError, match=f"no setting '{keyword}'; .*{message}"):
        kind(**tiny.ARGUMENTS, **{keyword: 10})


class Adapted(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


def negate(layer):
    layer.register_forward_post_hook(lambda layer, inputs, output: -output)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: negate(m.src_word_embedding), "word_embedding has a forward hook"),
        (lambda m: negate(m.src_pos_embedding.pos_encoder), "pos_encoder has a forward hook"),
        (lambda m: negate(m.transformer), "transformer has a forward hook"),
        (lambda m: negate(m.decoding), "decoding has a forward hook"),
        (lambda m: setattr(m.decoding, "forward", abs), "decoding is a .* its own forward"),
        (lambda m: nn.utils.weight_norm(m.trg_word_embedding.word_embedding), "embedding has a"),
        (lambda m: setattr(m.trg_word_embedding, "word_embedding", Adapted(60, 64)), "own forward"),
        (lambda m: setattr(m, "src_word_embedding", nn.Embedding(60, 64)), "be a WordEmbedding"),
        (lambda m: setattr(m.src_word_embedding.word_embedding, "_max_norm", 1), "has a max_norm"),
        (lambda m: setattr(m, "linear", lambda x: x), "linear is a function"),
    ],
)
def test_other_arithmetic_around_the_stacks_is_refused_by_name(change, message):
    model = faster_transformer()
    model(SOURCES)
    change(model)
    with pytest.raises((TypeError, ValueError), match=message):
        model(SOURCES)


def test_parts_that_stop_being_shared_are_followed():
    model = faster_decoder(max_out_len=4)
    model.src_word_embedding = stacks.randomise(copy.deepcopy(model.trg_word_embedding), 1)
    assert_equals_plain_paddle(model)
    model.linear = stacks.randomise(nn.Linear(64, 60), 2)
    assert_equals_plain_paddle(model)


def test_summary_leaves_a_whole_model_working():
    model = faster_transformer()
    with pytest.warns(UserWarning, match="do not see them"):
        paddle.summary(model, input=SOURCES)
    assert hypotheses(model(SOURCES).numpy()) == tiny.HYPOTHESES
