"""Many calls, many models, many threads, and forks."""

import gc
import multiprocessing
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import paddle
import pytest

import paddle_fast as pf
from benchmarks import large_model
from benchmarks.common import megabytes, megabytes_in_use
from tests.support.ft_inputs import tokens
from tests.support.ft_reference import T5
from tests.support.graphs import predictor_for, run_predictor
from tests.support.processes import in_a_new_process, python

# 10 MB of weights, and wide enough for its kernels to be split among threads.
WIDE = {"width": 128, "heads": 4, "head_size": 32, "inner": 1024, "vocabulary": 4000, "tied": False}


@pytest.fixture(scope="module")
def wide_folder(tmp_path_factory):
    return T5(**WIDE, q_scaling=32**-0.5).write_folder(tmp_path_factory.mktemp("wide"))


def random_sources(rng, vocabulary):
    return [
        rng.integers(3, vocabulary, rng.integers(1, 40)).tolist() for _ in range(rng.integers(1, 7))
    ]


def mixed_calls(folder, settling, calls):
    """The memory after the first calls and after all."""
    model, layer, rng = pf.load(folder), T5(vocabulary=60).whole(), np.random.default_rng(0)
    first, memory = model.generate([[5, 6, 1]]), []
    invalid = [
        lambda rows: model.generate([*rows, []]),
        lambda rows: model.generate([*rows, [60]]),
        lambda rows: model.generate([[5] * 99, *rows]),
        lambda rows: model.generate(rows, num_beams=1, do_sample=True, top_p=7.0),
        lambda rows: model.generate(
            rows, bad_words_ids=[[token] for token in range(60)], eos_token_id=[]
        ),
        lambda rows: layer(tokens([*rows, [-1]]), None, 2, 9, 0, 0),
    ]
    for number in range(1, calls + 1):
        rows = random_sources(rng, 60)
        beams, limit = rng.integers(1, 6), rng.integers(1, 25)
        if number % 10 == 0:
            with pytest.raises((ValueError, FloatingPointError)):
                rng.choice(invalid)(rows)
        elif number % 3 == 0:
            layer(tokens(rows), None, beams, limit, 5, 0.9, is_return_cross_attentions=number % 2)
        else:
            model.generate(rows, num_beams=beams, do_sample=bool(beams == 1), max_new_tokens=limit)
        if number in (settling, calls):
            memory.append(megabytes_in_use())
    assert model.generate([[5, 6, 1]]) == first
    return memory


@pytest.mark.parametrize(
    "counts", [(200, 500), pytest.param((1000, 10_000), marks=pytest.mark.stress)], ids=str
)
def test_memory_levels_off(tiny_folder, counts):
    settled, last = in_a_new_process(mixed_calls, str(tiny_folder), *counts)
    assert last < 1.02 * settled


def many_models(folder, count):
    """The memory after the first few models and after all."""
    reference, memory = T5(**WIDE), []
    for number in range(1, count + 1):
        pf.load(folder).generate([[5, 6, 1]], max_new_tokens=2)
        reference.whole()(tokens([[5, 6, 1]]), None, 1, 2, 0, 0)
        gc.collect()
        if number in (3, count):
            memory.append(megabytes_in_use())
    return memory


@pytest.mark.parametrize("count", [9, pytest.param(100, marks=pytest.mark.stress)])
def test_deleted_models_give_their_memory_back(wide_folder, count):
    settled, last = in_a_new_process(many_models, str(wide_folder), count)
    assert last - settled < 10


def loading_peak(folder):
    """The whole process's peak, and the tokens that the model then makes."""
    model = pf.load(folder, device="cpu")
    peak = megabytes("VmHWM")
    return peak, model.generate([[2, 651]], min_new_tokens=2, max_new_tokens=2).lengths


@pytest.mark.stress
def test_model_of_gemma_2bs_size_loads_in_little_more_than_its_weights():
    with tempfile.TemporaryDirectory() as folder:  # pytest would keep the 5 GB.
        weights = large_model.write_folder(Path(folder)) / 2**20
        peak, lengths = in_a_new_process(loading_peak, folder)
    assert weights < peak < 1.3 * weights
    assert lengths == [[2]]


@pytest.mark.parametrize("rounds", [2, pytest.param(40, marks=pytest.mark.stress)])
def test_eight_threads_equal_serial_calls(wide_folder, tmp_path, rounds):
    options = {"num_beams": 3, "max_new_tokens": 6}
    model, layer = pf.load(wide_folder), T5(**WIDE, q_scaling=32**-0.5).whole()
    pf.export(model, tmp_path, **options)
    original = predictor_for(tmp_path / "model", True)
    clones = [original.clone() for _ in range(8)]
    batches = [random_sources(np.random.default_rng(seed), 4000) for seed in range(8)]

    def work(number):
        given, results = tokens(batches[number]), []
        inputs = [paddle.to_tensor(array, "int64") for array in vars(given).values()]
        for _ in range(rounds):
            results.append(layer(given, None, 3, 6, 0, 0)[0].tolist())  # The first packs weights.
            results.append(model.generate(batches[number], **options))
            results.append([out.tolist() for out in run_predictor(clones[number], *inputs)])
        return results

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(work, range(8)))
    assert together == list(map(work, range(8)))


def forked_children(folder, count):
    """Each child's exit code. Other threads of the parent are decoding and packing meanwhile."""
    model, layer, rows = pf.load(folder), T5(**WIDE).whole(), [[5, 6, 7, 1]] * 4
    own = T5().whole()

    def decode():
        made = own(tokens(rows), None, 2, 5, 0, 0)[0].tolist()
        return made, model.generate(rows, num_beams=3, max_new_tokens=5)

    def repack():
        layer.refresh()
        layer(tokens(rows), None, 1, 1, 0, 0)

    def repeat(work):
        while len(codes) < count:
            work()

    expected, codes = decode(), []
    with ThreadPoolExecutor(2) as pool:
        busy = [pool.submit(repeat, work) for work in (decode, repack)]
        for _ in range(count):
            context = multiprocessing.get_context("fork")
            child = context.Process(target=lambda: sys.exit(7 if decode() == expected else 1))
            child.start()
            child.join(15)
            codes.append(child.exitcode)
            child.kill()
    for future in busy:
        future.result()
    return codes


@pytest.mark.skipif(paddle.get_device() != "cpu", reason="CUDA does not survive a fork")
@pytest.mark.parametrize("count", [4, pytest.param(100, marks=pytest.mark.stress)])
def test_forked_child_decodes(wide_folder, count):
    assert in_a_new_process(forked_children, str(wide_folder), count) == [7] * count


def test_more_threads_than_cores_are_not_started(wide_folder):
    rows, tasks = [[5, 6, 7, 1]] * 8, Path("/proc/self/task")
    expected = pf.load(wide_folder).generate(rows, max_new_tokens=5)
    before = len(list(tasks.iterdir()))
    assert pf.load(wide_folder, threads=64).generate(rows, max_new_tokens=5) == expected
    assert len(list(tasks.iterdir())) - before < multiprocessing.cpu_count()


def test_static_mode_does_not_end_the_process(tiny_folder):
    script = """if True:
        import sys, paddle, pytest, paddle_fast as pf
        paddle.enable_static()
        model = pf.load(sys.argv[1])
        with pytest.raises(RuntimeError, match="only in eager mode; for a graph, use export"):
            model.generate("w7")
        paddle.disable_static()
        assert model.generate("w7").texts == [["w6"]]
    """
    python(script, tiny_folder)
