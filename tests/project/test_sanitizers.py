"""The core under AddressSanitizer with UndefinedBehaviorSanitizer, and under ThreadSanitizer."""

import pytest

from tests.support.core.sanitizers import run_tests

HOSTILE = "tests/core/test_hostile_calls.py"
FOLDER = "tests/core/test_exported_folder.py"


def long(*arguments):
    return pytest.param(*arguments, marks=pytest.mark.stress)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("address", [HOSTILE, FOLDER, "-k", "fuzz or exported"]),
        ("thread", [HOSTILE, FOLDER, "-k", "callers"]),
        long("address", ["tests/core"]),
        long("address", [HOSTILE, FOLDER, "-m", "stress"]),
        long("thread", ["tests/core", "-k", "not fuzz"]),
        long("thread", [HOSTILE, "-k", "callers", "-m", "stress"]),
    ],
    ids=str,
)
def test_clean(kind, arguments, tmp_path):
    done = run_tests(kind, f"--basetemp={tmp_path}", *arguments)
    notes = sorted(tmp_path.glob("*/last call.txt"), key=lambda note: note.stat().st_mtime)
    last = notes[-1].read_text().strip() if notes else ""
    assert done.returncode == 0, "\n".join([done.stdout[-4000:], done.stderr[:6000], last])
