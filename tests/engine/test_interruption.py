"""Ctrl-C, and the end of the process, while a generation runs. Each needs a process of its own."""

import subprocess
import sys

import pytest

from tests.support.encoder_decoders import save_t5

# `endless` would take many minutes, so a case that waits for it runs into the time limit.
START = """
import os, signal, sys, threading, time
import paddle_fast as pf

model = pf.load(sys.argv[1])
short = lambda: model.generate([[5, 1]], max_new_tokens=9)
endless = lambda: model.generate([[5, 1]] * 16, num_beams=8, max_new_tokens=30000, eos_token_id=[])
before = short()
"""

CTRL_C = """
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    endless()
except KeyboardInterrupt:
    sys.exit(7 if short() == before else 1)
"""

EXIT = """
for _ in range(2):
    threading.Thread(target=endless, daemon=True).start()
time.sleep(0.5)
sys.exit(7)
"""


@pytest.mark.parametrize("script", [CTRL_C, EXIT], ids=["Ctrl-C", "exit"])
def test_process_does_not_wait_or_crash(script, tmp_path):
    save_t5(tmp_path)
    line = [sys.executable, "-c", START + script, tmp_path]
    done = subprocess.run(line, capture_output=True, text=True, timeout=60)
    assert done.returncode == 7, done.stderr
