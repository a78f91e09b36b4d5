"""FasterGenerator in static graphs and exports, alone and after a user's encoder."""

import re

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_fast as pf
from tests.support import faults, graphs, stacks
from tests.support.own_models import VOCABULARY, WIDTH, OwnModel, best, memory_of

LIMIT, LENGTHS = 6, [5, 1, 3]
MEMORY = memory_of(LENGTHS)
BEAM = {"num_beams": 3, "early_stopping": True, "max_new_tokens": LIMIT}
MEMORY_SPECS = [([None, None, WIDTH], "float32"), ([None], "int64")]
SOURCES = [[3, 4, 5, 6], [7, 8, 0, 0]]


class Translator(nn.Layer):
    def __init__(self, **options):
        super().__init__()
        self.own = OwnModel(scale=3.0, positions="sinusoid", tied=True)
        self.encoder, self.search, self.options = stacks.encoder(), self.own.generator(), options

    def encode(self, source):
        kept = source != 0
        memory = self.encoder(self.own.words(source), kept.unsqueeze([1, 2]))
        return memory, kept.astype("int64").sum(1)

    def forward(self, source):
        return self.search(*self.encode(source), **self.options)

    def expected(self, source):
        memory, lengths = self.encode(paddle.to_tensor(source))
        return self.own.expected(memory, lengths.tolist(), LIMIT, beams=3)[0]


def first(outputs):
    """Each row's best hypothesis, from a graph's ids and lengths."""
    ids, lengths = np.array(outputs[0]), np.array(outputs[1])
    return [row[0, :n].tolist() for row, n in zip(ids, lengths[:, 0], strict=True)]


def test_saved_alone(tmp_path):
    model = OwnModel(scale=3.0, positions="shifted", norm=True)
    search, (ids, scores) = model.generator(**BEAM), model.expected(MEMORY, LENGTHS, LIMIT, 3)
    model.train()  # The parts are then described again while the graph is traced.
    for form in [search, *graphs.saved_forms(search, MEMORY_SPECS, tmp_path)]:
        outputs = form(MEMORY, paddle.to_tensor(LENGTHS))
        assert first(outputs) == ids
        np.testing.assert_allclose(np.ravel(np.array(outputs[2])), scores, atol=1e-3)


def test_saved_after_an_encoder(tmp_path):
    model = Translator(**BEAM)
    assert first(model(paddle.to_tensor(SOURCES))) == model.expected(SOURCES)

    def sources(rng, batch, length):
        return [paddle.to_tensor(rng.integers(1, VOCABULARY, (batch, length)))]

    graphs.assert_every_form_equals(model, [graphs.IDS], sources, tmp_path)


@pytest.mark.parametrize("full_graph", [True, False])
def test_a_graph_follows_the_weights(full_graph):
    model = Translator(**BEAM)
    model.eval()
    paddle.jit.to_static(model, full_graph=full_graph)
    for seed in (1, 2):
        stacks.randomise(model.own, seed)
        assert first(model(paddle.to_tensor(SOURCES[:seed]))) == model.expected(SOURCES[:seed])


def test_a_graph_in_training_mode():
    model = OwnModel()
    graph = paddle.jit.to_static(model.generator(**BEAM), full_graph=True)
    found = graph(MEMORY, paddle.to_tensor(LENGTHS))
    assert first(found) == model.expected(MEMORY, LENGTHS, LIMIT, 3)[0]


def test_samples_and_prefixes_in_a_graph():
    options = {"do_sample": True, "num_return_sequences": 2, "seed": 5, "prefix_ids": [9, 4]}
    model, source = Translator(**options), paddle.to_tensor(SOURCES)
    model.eval()
    expected = model.search.generate(*model.encode(source), **options).sequences
    paddle.jit.to_static(model, input_spec=graphs.input_spec([graphs.IDS]), full_graph=True)
    ids, lengths, _ = (tensor.numpy() for tensor in model(source))
    assert [[ids[b, k, : lengths[b, k]].tolist() for k in (0, 1)] for b in (0, 1)] == expected
    assert (ids[:, :, :2] == [9, 4]).all()
    no_rows = paddle.to_tensor(np.zeros((0, 3, WIDTH)))
    assert model.search(no_rows, do_sample=True, num_return_sequences=2)[1].shape == [0, 2]


def test_what_a_graph_cannot_hold(tmp_path):
    class Lists(Translator):
        def forward(self, source):
            return self.search.generate(*self.encode(source))

    class Late(Translator):
        def forward(self, source):
            return self.own.generator()(*self.encode(source))

    for model, message in [
        (Late(), "positions is a tensor of a static graph"),
        (Lists(), "call the FasterGenerator itself"),
        (Translator(max_new_tokens=[1, 2]), "differs by row"),
        (Translator(max_new_tokens=13), "positions for 12"),
    ]:
        with pytest.raises(Exception, match=message):
            pf.export(model, tmp_path, input_spec=graphs.input_spec([graphs.IDS]))
    with pytest.raises(TypeError, match="num_beams would have no effect"):
        pf.export(Translator(), tmp_path, num_beams=2)
    assert list(tmp_path.iterdir()) == []


def test_exported_alone(tmp_path):
    model = OwnModel(tied=True)
    ids, _ = model.expected(MEMORY, LENGTHS, LIMIT, 3)
    pf.export(model.generator(), tmp_path / "first", **BEAM)
    pf.export(pf.load(tmp_path / "first"), tmp_path / "second")
    assert best(pf.load(tmp_path / "second").generate(MEMORY, memory_lengths=LENGTHS)) == ids
    assert (
        first(paddle.jit.load(str(tmp_path / "second/model"))(MEMORY, paddle.to_tensor(LENGTHS)))
        == ids
    )
    predictor = graphs.predictor_for(tmp_path / "first/model", optimise=True)
    assert predictor.get_input_names() == ["memory", "memory_lengths"]


def test_exported_after_an_encoder(tmp_path):
    model, specs = Translator(**BEAM), [paddle.static.InputSpec([None, None], "int64", "source")]
    expected = model.expected(SOURCES)
    model.train()
    pf.export(model, tmp_path, input_spec=specs)
    assert all(part.training for part in model.sublayers(include_self=True))
    with pytest.raises(ValueError, match=r"graph of a Translator.*paddle\.jit\.load"):
        pf.load(tmp_path)
    results = graphs.run_without_the_package(tmp_path, [{"source": SOURCES}])
    assert [first(outputs) for (outputs,) in results] == [expected] * 3


@pytest.mark.parametrize("missing", [1, 1000, "whole tensors"])
def test_weights_that_are_cut_short_replace_no_export(tmp_path, monkeypatch, missing):
    model, specs, save = Translator(), graphs.input_spec([graphs.IDS]), paddle.jit.save
    pf.export(model, tmp_path, input_spec=specs)
    before = faults.contents(tmp_path)

    def save_on_a_full_disk(layer, path, *rest):
        save(layer, path, *rest)
        with open(f"{path}.pdiparams", "r+b") as file:
            if missing == "whole tensors":
                # Each tensor starts with 16 bytes of zeros, and then the size of its description.
                starts = re.finditer(rb"\0{16}[^\0]\0{3}\x08", file.read())
                file.truncate([start.start() for start in starts][-1])
            else:
                file.truncate(file.seek(0, 2) - missing)

    monkeypatch.setattr(paddle.jit, "save", save_on_a_full_disk)
    with pytest.raises(OSError, match="not written whole"):
        pf.export(model, tmp_path, input_spec=specs)
    assert faults.contents(tmp_path) == before
