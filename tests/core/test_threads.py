"""The thread pool: the same bits from any number of workers, and kernels that are interrupted."""

import ctypes
import functools
import multiprocessing
import os
import sys
import threading

import numpy as np
import pytest

from benchmarks.driver import Core
from paddle_fast.base._dtypes import DTYPES
from paddle_fast.engine._records import number_inputs, record
from tests.support import reference
from tests.support.core import machine, models
from tests.support.core.kernels import QUANTISED, stored

THREADS = (1, 2, 3, 5, 8)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def linear(rows, dtype="float32", packed=True):
    """Eight threads need 65 panels of a plain matrix, which they take eight at a time."""
    weight, _ = stored(normal(70, 4200), dtype, packed)
    tensors = {"x": normal(rows, 70), "y": np.zeros((rows, 4200), np.float32), "weight": weight}
    fields = {"rows": rows, "inputs": 70, "outputs": 4200, "weight.format": dtype}
    fields |= {"activation": "gelu", "combine": "store", "norm": "layer", "norm.epsilon": 0}
    return "linear", tensors, fields


def attention(rows, sequences):
    keys, values = normal(2, sequences, 3, 800, 16)
    sequence = np.arange(rows, dtype=np.int32) % sequences
    tensors = {"keys": keys, "values": values, "queries": normal(rows, 9 * 16)}
    tensors |= {"sequence": sequence, "visible": np.arange(800 - rows, 800, dtype=np.int32)}
    tensors |= {"position": tensors["visible"] - 1, "y": np.zeros((rows, 9 * 16), np.float32)}
    fields = {"keys.layout": "bhtd", "values.layout": "bhtd", "sequences": sequences, "rows": rows}
    fields |= {"heads": 9, "cache_heads": 3, "head_size": 16, "max_keys": 800, "scale": 0.25}
    return "attend", tensors, fields


def selection(name, width, tensors, **fields):
    tensors = {**tensors, "logits": normal(11, 3000), "log_sum_exp": np.zeros(11, np.float32)}
    tensors |= {"ids": np.zeros((11, *width), np.int32), "values": normal(11, *width)}
    return name, tensors, {"rows": 11, "vocabulary": 3000, **fields}


def kernels():
    layouts = [*((dtype, False) for dtype in DTYPES), *((d, True) for d in [*DTYPES, *QUANTISED])]
    yield from (linear(rows, *layout) for layout in layouts for rows in (1, 4, 50))
    yield from (attention(rows, sequences) for rows, sequences in [(1, 1), (6, 6), (150, 1)])
    yield selection("top_k", [8], {}, count=8)
    uniform = {"uniform": np.linspace(0, 0.99, 11, dtype=np.float32)}
    yield selection("sample", [], uniform, temperature=0.8, top_k=0, top_p=0.9)


def run_kernel(core, name, tensors, fields, threads):
    return core.kernel(name, tensors, {**fields, "threads": threads}).values()


def generate(core, model, threads):
    sources = np.random.default_rng(0).integers(2, 600, (5, 40))
    fields = {"beams": 3, "max_new_tokens": 6, "threads": threads}
    ids, scores = models.search(core, model, sources, **fields)
    return np.array([token for row in ids for made in row for token in made]), scores


def compare_thread_counts(compute):
    """The pool starts a worker only when a kernel has work for it, so counting proves both."""
    # ThreadSanitizer has threads of its own, and starts one along with the process's first.
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    found, others = set(), len(os.listdir("/proc/self/task")) - 1
    for threads in THREADS:
        found |= {b"".join(array.tobytes() for array in compute(threads)) for _ in range(2)}
        assert len(os.listdir("/proc/self/task")) - others == threads, (threads, compute.args[1])
    assert len(found) == 1, compute.args[1]


def main(library):
    core = Core(library)
    state = reference.random_state(5, vocabulary=600, width=192, inner=520)
    cases = [functools.partial(run_kernel, core, *kernel) for kernel in kernels()]
    cases.append(functools.partial(generate, core, models.translator(core, state, 3, "bfloat16")))
    for case in cases:
        child = multiprocessing.get_context("fork").Process(
            target=compare_thread_counts, args=[case]
        )
        child.start()
        child.join()
        assert child.exitcode == 0


@pytest.fixture
def local_core(core):
    if not core.paths[0]:
        pytest.skip("this core runs in another process")
    return core


def test_any_number_of_real_workers_gives_the_same_bits(cpu_core, local_core, tmp_path):
    machine.run(tmp_path, "-m", "tests.core.test_threads", cpu_core.paths[0])


@pytest.fixture
def interrupt(local_core):
    """A list of what the interrupt check answers. Once that is used up, it answers no."""
    answers, library = [], ctypes.CDLL(str(local_core.paths[0]))
    check = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: answers.pop(0) if answers else 0)
    library.pf_set_interrupt_check(check)
    yield answers
    library.pf_set_interrupt_check(None)


@pytest.mark.parametrize("kernel", [linear(400), attention(150, 1)], ids=["linear", "attend"])
def test_a_kernel_stops_between_its_blocks(cpu_core, interrupt, kernel):
    name, tensors, fields = kernel
    names, arrays = number_inputs(tensors)
    buffers = list(map(cpu_core.put, arrays))
    interrupt.append(1)
    with pytest.raises(InterruptedError):
        cpu_core.call("pf_kernel", "", [], record(name, {**names, **fields, "threads": 1}), buffers)
    assert not buffers[names["y"]].read()[-1, -1]


def test_a_generation_can_stop_at_any_check(core, interrupt):
    model = models.translator(core, reference.random_state(3, 20, 12, 20), 2)
    search = functools.partial(models.search, core, model, [[3, 4]], max_new_tokens=4, end_ids=None)
    interrupt += [0] * 1000
    expected = search()[0]
    checks = 1000 - len(interrupt)
    for passed in range(checks - 1):
        interrupt[:] = [0] * passed + [1]
        with pytest.raises(InterruptedError):
            search()
    assert search()[0] == expected


if __name__ == "__main__":
    main(sys.argv[1])
