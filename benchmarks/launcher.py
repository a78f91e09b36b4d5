"""Jobs of Paddle's launcher, on the loopback address."""

import os
import subprocess
import sys
from pathlib import Path

LOOPBACK = {"POD_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
COMMAND = Path(sys.executable).with_name("paddle-fast")


def launch(
    folder: Path, script: str | Path, *arguments: object, ranks: int = 2
) -> subprocess.CompletedProcess[str]:
    """Runs a job in `folder`. Its output is that of the first rank and of any failed rank."""
    launcher = [sys.executable, "-m", "paddle.distributed.launch", "--nproc_per_node", ranks]
    return subprocess.run(
        list(map(str, [*launcher, script, *arguments])),
        cwd=folder,
        env=os.environ | LOOPBACK | {"PYTHONPATH": str(Path(__file__).parents[1])},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=600,
    )
