"""Input past a stated limit is refused before any work, and each limit can be moved."""

import pytest

import paddle_fast as pf

from . import tiny


def test_memory_of_one_call(tiny_folder, monkeypatch):
    model = pf.load(tiny_folder)
    monkeypatch.setenv("PADDLE_FAST_MAX_MEGABYTES", "2")
    # 2 layers x (keys, values) x 64 floats, for 16 rows x 32 beams x 60 steps, are 31.5 MB.
    with pytest.raises(MemoryError, match=r"least 3\d MB; the limit is 2, .*_MAX_MEGABYTES raises"):
        model.generate([[7, 1]] * 16, num_beams=32, max_new_tokens=60)
    assert model.generate(tiny.ROWS[1]).sequences == [[[6, 1]]]
    monkeypatch.setenv("PADDLE_FAST_MAX_MEGABYTES", "50")
    assert model.generate([[7, 1]] * 16, num_beams=32, max_new_tokens=60).texts == [["w6"]] * 16
