"""What each rank runs in test_ranks.py: `python rank_job.py FOLDER TASK...`, under the launcher."""

import os
import pickle
import signal
import sys
import time
import traceback
from dataclasses import replace
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

import paddle_fast as pf
from benchmarks.common import megabytes, reset_peak
from tests.support.ft_inputs import tokens
from tests.support.ft_reference import T5

RANK = int(os.environ.get("PADDLE_TRAINER_ID", 0))
EXPERTS = T5(
    **{"heads": 4, "head_size": 6, "layers": 3, "with_bias": True, "adapter": 6},
    **{"experts": 3, "moe_k": 2, "moe_layers": (1,)},
)
TEXTS = ["translate English to German: " + text for text in ("Hello.", "The house is very old.")]
# These rows fill several micro-batches, both in the prefill and in a decode step.
IDS = [np.random.default_rng(n).integers(2, 37, 1 + 5 * n % 13).tolist() for n in range(12)]
SEARCHES = {
    "greedy": {"num_beams": 1},
    "beam": {"num_beams": 4, "num_return_sequences": 2},
    "sample": {"do_sample": True, "seed": 7, "top_p": 0.9},
}


def searches(model, inputs):
    for name, options in SEARCHES.items():
        result = model.generate(inputs, max_new_tokens=8, **options)
        yield name, (result.sequences, result.scores)


def ft_classes(folder, ranks):
    reference = replace(EXPERTS, ranks=ranks)
    lists = [reference.weight_class(side) for side in ("encoder", "decoder")]
    for weights in lists:
        weights.load_from_bin(folder, "Megatron-DeepSpeed")
    return pf.FTT5(reference.encoder(lists[0].w), reference.decoding(lists[1].w))


def results(root, tensor=1, stages=1):
    """Each case is a pair: a value that must equal one process's, and one that must be close."""
    split = {"tensor_parallel": tensor, "pipeline_parallel": stages, "device": "cpu"}
    names = {"t5": "google-t5/t5-small", **{n: root / n for n in ("experts", "gemma", "tiny")}}
    models = {key: pf.load(name, **split) for key, name in names.items()}
    found = {
        f"{key} {search}": result
        for key, model in models.items()
        for search, result in searches(model, TEXTS if key == "t5" else IDS)
    }
    gemma, experts = models["gemma"], models["experts"]
    found["stream"] = [(t.row, t.id) for t in gemma.stream(IDS[:2], max_new_tokens=5)], 0
    with pytest.MonkeyPatch.context() as patch:
        if RANK == 0 and tensor * stages > 1:  # The other ranks must take the same turns.
            patch.setenv("PADDLE_FAST_MAX_MEGABYTES", "16")
        in_turns = models["t5"].generate(TEXTS * 4)
    found["in turns"] = in_turns.sequences, in_turns.scores
    found["score"] = None, np.concatenate(experts.score(IDS, IDS[::-1]))
    attended = experts.generate(IDS[:2], max_new_tokens=3, output_attentions=True)
    found["attentions"] = attended.sequences, attended.cross_attentions[1][0]
    gemma.setup_caches(3, max_seq_len=20)
    ids = np.arange(57).reshape(3, 19)
    steps = [gemma(ids[:, at], input_pos=at) for at in (np.arange(18), [18])]
    found["own loop"] = None, np.concatenate(steps, axis=1)

    whole = ft_classes(root / "experts", (tensor, stages))
    made, _, scores = whole(tokens(IDS), None, 3, 6, 0, 0.0, is_return_cum_log_probs=True)
    found["FTT5"] = made.tolist(), scores
    found["FTT5Encoder"] = None, whole.encoder(ids % 37, [19, 3, 8]).numpy()

    paddle.seed(RANK)
    unseeded = [
        gemma.generate(IDS, do_sample=True, max_new_tokens=6).sequences,
        whole(tokens(IDS), None, 1, 6, 5, 0.0, random_seed=None)[0].tolist(),
    ]
    sizes = {
        "t5": sum(w.size * w.element_size() for w in models["t5"]._loaded.weights),
        "FTT5": sum(p.size for p in whole.parameters()),
    }
    return {"cases": found, "unseeded": unseeded, "sizes": {k: int(n) for k, n in sizes.items()}}


def families(root, tensor=1, stages=1):
    split = {"tensor_parallel": tensor, "pipeline_parallel": stages}
    found = {}
    for folder in sorted((root / "families").iterdir()):
        result = pf.load(folder, **split).generate(IDS[:4], num_beams=2, max_new_tokens=4)
        found[folder.name] = result.sequences, result.scores
    return {"cases": found}


def gemma(root, tensor=1, stages=1):
    model = pf.load(root / "gemma", tensor_parallel=tensor, pipeline_parallel=stages)
    return {"cases": dict(searches(model, IDS))}


def peak(root):
    """The megabytes that a rank adds, at most, while it loads its half."""
    pf.load(root / "gemma", tensor_parallel=2)  # Imports are not the model's memory.
    before = reset_peak()
    pf.load(root / "wide", tensor_parallel=2)
    return megabytes("VmHWM") - before


def errors(root):
    """Returns each bad call's message, and then a result that shows that the job goes on."""
    folder, messages = root / "gemma", {}
    model = pf.load(folder, tensor_parallel=2)
    calls = {
        "world": lambda: pf.load(folder, tensor_parallel=2, pipeline_parallel=2),
        "heads": lambda: pf.load(root / "three heads", tensor_parallel=2),
        "layers": lambda: pf.load(root / "three heads", pipeline_parallel=2),
        "split": lambda: pf.load(folder, tensor_parallel=1 + RANK, pipeline_parallel=2 - RANK),
        "model": lambda: pf.load(root / ["gemma", "tiny"][RANK], tensor_parallel=2),
        "inputs": lambda: model.generate([[3, 4 + RANK]]),
        "options": lambda: model.generate([[3]], num_beams=2 + RANK),
        "seed": lambda: model.generate([[3]], do_sample=True, seed=[None, 1][RANK]),
        "call": lambda: model([[3]]) if RANK else model.generate([[3]]),
        "token": lambda: model.generate(np.array([[67]])),
        "export": lambda: pf.export(model, root / "never"),
        "graph": lambda: paddle.jit.to_static(
            ft_classes(root / "experts", (2, 1)).encoder, full_graph=True
        )(paddle.ones([1, 2], "int64"), paddle.to_tensor([2])),
    }
    for name, call in calls.items():
        try:
            call()
        except ValueError as error:
            messages[name] = str(error)
    return messages, dict(searches(model, IDS))["greedy"][0]


def interrupted(root, tensor, stages):
    """A timer interrupts only the second rank. Returns the error, and the next call's result."""
    model = pf.load(root / "gemma", tensor_parallel=tensor, pipeline_parallel=stages)

    def handler(_, frame):
        if any(f.f_code.co_name == "run_op" for f, _ in traceback.walk_stack(frame)):
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.3 * RANK, 0.05)
    with pytest.raises((KeyboardInterrupt, RuntimeError)) as caught:
        model.generate([[3]], min_new_tokens=8000, max_new_tokens=8000)
    assert signal.signal(signal.SIGALRM, signal.SIG_DFL) is handler
    return repr(caught.value), dict(searches(model, IDS))["greedy"][0]


def own(root, when):
    """Returns the ports that this rank listens on, and its own group's address and sum."""
    if when == "before":
        dist.init_parallel_env()
    files = {path.resolve().name for path in Path("/proc/self/fd").iterdir()}
    tables = Path("/proc/self/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()]
    listening = {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in files}
    dist.all_reduce(total := paddle.to_tensor([1 + RANK]))
    return listening, dist.collective._default_store.get(str(RANK)), total.item()


def fail(root, how):
    """The second rank fails while the first waits for it."""
    model = pf.load(root / "gemma", tensor_parallel=2)
    if RANK == 1:
        (root / "failed").touch()
        if how == "raises":
            raise KeyError("the second rank's own message")
        if how == "leaves":
            sys.exit(0)
        signal.setitimer(signal.ITIMER_REAL, 0.3)  # Unhandled, it kills the process in the op.
    model.generate([[3]], min_new_tokens=8000, max_new_tokens=8000)


def late(root):
    """The second rank arrives after gloo's own timeout has passed."""
    model = pf.load(root / "gemma", tensor_parallel=2)
    time.sleep(35 * RANK)
    return model.generate([[3]], min_new_tokens=5, max_new_tokens=5).lengths


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for task in sys.argv[2:]:
        name, *words = task.split()
        value = globals()[name](root, *(int(w) if w.isdigit() else w for w in words))
        (root / f"{task}.{RANK}").write_bytes(pickle.dumps(value))
