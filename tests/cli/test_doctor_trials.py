"""The trials of `doctor --gpu`, with the CPU as the device."""

import dataclasses
import math

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file, save_file

import paddle_fast as pf
from paddle_fast.cli import _trials


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(_trials, "_FAST", math.inf)
    monkeypatch.setattr(_trials, "_TIMING_SECONDS", 0.01)
    device = paddle.get_device()
    paddle.set_device("cpu")
    yield
    paddle.set_device(device)


@pytest.fixture
def task(tmp_path):
    return _trials._Task("cpu", _trials.TINY, tmp_path)


def changed(task, change):
    """The task's model, with each tensor replaced by `change` of its name and values."""
    path = task.folder / "model.safetensors"
    tensors = {name: change(name, t.astype("float32")) for name, t in load_file(path).items()}
    path.unlink()
    save_file(tensors, path)
    return pf.load(task.folder)


@pytest.mark.parametrize("trial", ["generation", "swap", "jit_load", "predictor"])
def test_right_answers_pass(trial, tmp_path):
    assert getattr(_trials, trial)("cpu", tmp_path).startswith("agrees with the CPU; tokens/s:")


def test_fast_device_goes_on_to_the_larger_model(monkeypatch, tmp_path):
    monkeypatch.setattr(_trials, "_FAST", 0)
    monkeypatch.setattr(_trials, "SMALL", _trials.Size(64, 2, 2, 96, 3, 4))
    assert "2 layer(s) of width 64" in _trials.generation("cpu", tmp_path)


@pytest.mark.parametrize("beams", [1, 4])
def test_rounding_is_no_alarm(beams, task):
    draw = np.random.default_rng(0)
    noisy = changed(task, lambda _, t: t * draw.uniform(0.999, 1.001, t.shape).astype("float32"))
    task.check(beams, task.size.batch, task.generate(noisy, beams, task.size.batch))


@pytest.mark.parametrize("part", ["EncDecAttention.k.", "SelfAttention.v.", "relative_attention"])
def test_wrong_arithmetic_fails(part, task):
    wrong = changed(task, lambda name, t: t / 2 if "decoder" in name and part in name else t)
    with pytest.raises(RuntimeError, match="differ from the CPU's"):
        task.check(4, task.size.batch, task.generate(wrong, 4, task.size.batch))


def check(task, beams, rows, ids):
    """As from a device that scores its outputs rightly, however it chose them."""
    scores = task.on_cpu.score(task.ids[: len(ids)], ids, task.mask[: len(ids)])
    task.check(beams, rows, (ids, [*map(sum, scores)]))


@pytest.mark.parametrize("beams", [1, 4])
def test_missing_tokens_or_rows_fail(beams, task):
    ids = task.generate(task.model, beams, 5)[0]
    for wrong in ([row[:1] for row in ids], ids[:4]):
        with pytest.raises(RuntimeError, match=r"5 output\(s\) of 6 tokens are due"):
            check(task, beams, 5, wrong)


@pytest.mark.parametrize("beams", [1, 4])
@pytest.mark.parametrize(("wrong", "rows"), [(1, 1), (1, 5), (3, 5), (5, 5), (16, 32)])
def test_arbitrary_tokens_fail(wrong, rows, beams, tmp_path):
    task = _trials._Task("cpu", dataclasses.replace(_trials.TINY, batch=rows), tmp_path)
    ids = task.generate(task.model, beams, rows)[0]
    with pytest.raises(RuntimeError, match="greedy choices" if beams == 1 else "below the CPU's"):
        check(task, beams, rows, [[7] * 6] * wrong + ids[wrong:])


@pytest.mark.parametrize("rows", [1, 5])
def test_greedy_search_in_place_of_beams_fails(rows, task):
    with pytest.raises(RuntimeError, match="below the CPU's"):
        task.check(4, rows, task.generate(task.model, 1, rows))


def test_one_row_may_lose_its_best_beam_but_not_two(task):
    ids, greedy = (task.generate(task.model, beams, 5)[0] for beams in (4, 1))
    ids[1] = greedy[1]
    check(task, 4, 5, ids)
    ids[3] = greedy[3]
    with pytest.raises(RuntimeError, match="below the CPU's"):
        check(task, 4, 5, ids)


def test_greedy_tie_may_fall_either_way_and_later_tokens_still_count(task):
    first = task.generate(task.model, 1, 1)[0][0][0]
    twin = 2 if first != 2 else 3

    def tied(name, values):
        if name == "lm_head.weight":
            values[twin] = values[first] * 0.999
        return values

    task.on_cpu = changed(task, tied)
    ids = task.generate(task.on_cpu, 1, 5, prefix_ids=[[twin], [], [], [], []])[0]
    check(task, 1, 5, ids)
    ids[0][-1] = 0
    with pytest.raises(RuntimeError, match="greedy choices"):
        check(task, 1, 5, ids)


def test_swap_that_ignores_the_mask_fails(monkeypatch, tmp_path):
    accelerate = pf.accelerate

    def careless(decoder):
        fast = accelerate(decoder)
        fast.register_forward_pre_hook(lambda _, given: (*given[:3], None, given[4]))
        return fast

    monkeypatch.setattr(pf, "accelerate", careless)
    with pytest.raises(RuntimeError, match=r"outputs.* differ from the CPU's"):
        _trials.swap("cpu", tmp_path)
