"""Jobs of Paddle's launcher, on the loopback address."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT

LOOPBACK = {"POD_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
COMMAND = Path(sys.executable).with_name("paddle-fast")


def launch(folder, script, *arguments, ranks=2):
    """Runs in `folder`. The output is the first rank's and, if one has failed, that rank's."""
    launcher = [sys.executable, "-m", "paddle.distributed.launch", "--nproc_per_node", ranks]
    return subprocess.run(
        list(map(str, [*launcher, script, *arguments])),
        cwd=folder,
        env=os.environ | LOOPBACK | {"PYTHONPATH": str(ROOT)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=600,
    )
