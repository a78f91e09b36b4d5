"""Split models in real jobs, with gloo on the loopback address, against one process."""

import pickle
import re
import time

import numpy as np
import paddle
import pytest

import paddle_fast as pf
from benchmarks.launcher import launch
from tests.support import decoders, rank_job, tiny
from tests.support.encoder_decoders import SWITCH, save_bart, save_t5

pytestmark = pytest.mark.skipif(
    paddle.device.cuda.device_count() > 0, reason="the launcher would give each rank a GPU"
)


def run(root, ranks, *tasks):
    """Each task's result on each rank."""
    done = launch(root, rank_job.__file__, root, *tasks, ranks=ranks)
    assert done.returncode == 0, done.stdout
    return [[pickle.loads((root / f"{t}.{r}").read_bytes()) for r in range(ranks)] for t in tasks]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    rank_job.EXPERTS.write_folder(root / "experts", deepspeed=True)
    decoders.save("gemma2", root / "gemma", num_key_value_heads=1)
    sizes = {"num_attention_heads": 3, "num_key_value_heads": 3, "num_hidden_layers": 1}
    decoders.save("llama", root / "three heads", **sizes)
    tiny.write_folder(root / "tiny")
    sizes = {"hidden_size": 384, "intermediate_size": 2048, "num_hidden_layers": 8}
    decoders.save("llama", root / "wide", vocab_size=4001, head_dim=64, **sizes)

    families = root / "families"
    for family in ("gemma", "gemma3_text", "llama"):
        decoders.save(family, families / family, attention_bias=True)
    sizes = {"encoder_layers": 2, "encoder_attention_heads": 2, "decoder_attention_heads": 6}
    for family in ("bart", "marian"):
        save_bart(families / family, family, **sizes)
    sizes = {"num_heads": 4, "num_decoder_layers": 2, "num_sparse_decoder_layers": 1}
    save_t5(families / "switch", **SWITCH, **sizes)
    return root


@pytest.fixture(scope="module")
def alone(root):
    return rank_job.results(root)


@pytest.fixture(scope="module")
def two_ranks(root):
    tasks = ["peak", "results 2 1", "results 1 2", "families 2 1", "families 1 2", "errors"]
    tasks = ["own before", *tasks, "interrupted 2 1", "interrupted 1 2", "own after"]
    return dict(zip(tasks, run(root, 2, *tasks), strict=True))


def assert_like_one_process(ranks, alone):
    for rank in ranks[1:]:
        for key in rank.keys() - {"sizes"}:
            np.testing.assert_equal(rank[key], ranks[0][key])
    for name, (equal, close) in alone["cases"].items():
        assert ranks[0]["cases"][name][0] == equal, name
        np.testing.assert_allclose(ranks[0]["cases"][name][1], close, 0, 1e-4, err_msg=name)


@pytest.mark.parametrize("split", ["2 1", "1 2"], ids=["tensor", "pipeline"])
def test_two_ranks(two_ranks, alone, root, split):
    assert_like_one_process(two_ranks[f"results {split}"], alone)
    assert_like_one_process(two_ranks[f"families {split}"], rank_job.families(root))


@pytest.mark.stress
def test_three_stages(root):
    assert_like_one_process(*run(root, 3, "gemma 1 3"), rank_job.gemma(root))


@pytest.mark.stress
def test_two_by_two(root, alone):
    before, found, after = run(root, 4, "own before", "results 2 2", "own after")
    assert_like_one_process(found, alone)
    assert after == before


def test_the_ports_and_the_group_of_a_plain_job_stay_as_they_are(two_ranks):
    assert [len(listening) for listening, *_ in two_ranks["own before"]] == [1, 0]
    assert two_ranks["own after"] == two_ranks["own before"]


def test_a_tensor_rank_keeps_little_more_than_half(two_ranks, alone, root):
    whole = (root / "wide" / "model.safetensors").stat().st_size / 2**20
    assert 0.4 * whole < min(two_ranks["peak"]) <= max(two_ranks["peak"]) < 0.6 * whole
    for rank in two_ranks["results 2 1"]:
        assert rank["sizes"]["t5"] < 0.51 * alone["sizes"]["t5"]
        assert rank["sizes"]["FTT5"] < 0.6 * alone["sizes"]["FTT5"]


ERRORS = {
    "world": "tensor_parallel=2 and pipeline_parallel=2 need 4 processes, but this job has 2",
    "heads": "3 attention heads; the number of tensor-parallel ranks, 2, must divide that",
    "layers": "1 layers to share among 2 pipeline stages",
    "split": "the number of tensor ranks is 1 on rank 0 and 2 on rank 1",
    "model": "the ranks disagree: model is",
    "inputs": r"the ranks disagree: source is \[1, 2\] with the checksum",
    "options": "the ranks disagree: beams is 2 on rank 0 and 3 on rank 1",
    "seed": "the ranks disagree",
    "call": "the ranks disagree",
    "token": "67",
    "export": "split across ranks cannot be exported",
    "graph": "runs only in eager mode",
}


def test_every_rank_gets_each_error_and_the_job_goes_on(two_ranks, alone, root):
    for messages, afterwards in two_ranks["errors"]:
        for name, pattern in ERRORS.items():
            assert re.search(pattern, messages[name], re.S), messages[name]
        assert afterwards == alone["cases"]["gemma greedy"][0]
    assert not (root / "never").exists()


@pytest.mark.parametrize("split", ["2 1", "1 2"], ids=["tensor", "pipeline"])
def test_all_ranks_leave_a_call_when_one_is_interrupted(two_ranks, alone, split):
    errors, afterwards = zip(*two_ranks[f"interrupted {split}"], strict=True)
    assert "rank 1 was interrupted" in errors[0]
    assert errors[1] == "KeyboardInterrupt()"
    assert list(afterwards) == [alone["cases"]["gemma greedy"][0]] * 2


def test_without_the_launcher(root):
    with pytest.raises(ValueError, match=r"has 1; start it with .*launch --nproc_per_node 2"):
        pf.load(root / "gemma", pipeline_parallel=2)
    with pytest.raises(ValueError, match="tensor_parallel is 0"):
        pf.load(root / "gemma", tensor_parallel=0)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raises", "the second rank's own message"),
        pytest.param("dies", "code -14 log", marks=pytest.mark.stress),
        pytest.param("leaves", "rank 0 cannot reach the others", marks=pytest.mark.stress),
    ],
)
def test_a_failed_rank_ends_the_job(root, how, message):
    done = launch(root, rank_job.__file__, root, f"fail {how}")
    assert done.returncode != 0
    assert message in done.stdout, done.stdout
    assert time.time() - (root / "failed").stat().st_mtime < 30


@pytest.mark.stress
def test_a_late_rank_is_waited_for(root):
    assert run(root, 2, "late") == [[[[5]]] * 2]
