"""`paddle-fast doctor --gpu` on the plug-in's device."""

from functools import partial

from custom_ops import build
from tests.device import plugin
from tests.support.commands import command, report
from tests.support.core import libraries

SEARCHES = ["Generation", "Export, jit", "Export, predict"]


def doctor(**variables):
    done = command("doctor", "--gpu", check=False, **variables)
    return done.returncode, report(done.stdout)


def test_device_agrees_with_the_cpu(emulator):
    status, found = doctor()
    assert status == 0, found
    assert found["Device"] == "emulated:0 runs Paddle's ops and ours"
    for name in [*SEARCHES, "Swap"]:
        assert found[name].startswith("agrees with the CPU; tokens/s:")


def test_kernel_that_confuses_the_beams_is_caught(emulator, tmp_path, monkeypatch):
    right, wrong = "a.visible.slots.find(sequence, position)", tmp_path / "attend_row.cu"
    text = (build.SOURCES / "cuda/attend_row.cu").read_text()
    assert text.count(right) == 1
    # A beam reads the keys of the one before it, if both are of one sentence.
    sibling = "a.visible.slots.find(sequence - 1, 0) == a.visible.slots.find(sequence, 0)"
    fault = f"a.visible.slots.find(sequence - (sequence > 0 && {sibling}), position)"
    wrong.write_text(text.replace(right, fault))
    with_fault = partial(libraries.emulated_library, replacement=wrong)
    monkeypatch.setattr(libraries, "emulated_library", with_fault)
    monkeypatch.setattr(plugin, "LIBRARY", tmp_path / "plugin" / build.LIBRARY)
    status, found = doctor(CUSTOM_DEVICE_ROOT=str(plugin.build_plugin()))
    assert status == 1
    assert found["Generation"].startswith("PROBLEM: the log-probabilities at beam 4 differ")
    assert not any(found[name].startswith("agrees") for name in SEARCHES)
    assert found["Swap"].startswith("agrees")  # It has no beams.
