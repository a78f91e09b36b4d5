"""Two hosts on this machine: namespaces that are joined to each other and to nothing else.

The namespaces have no names, so runs cannot collide. A host's first process only reads a pipe from
this one. When that closes, even by a kill, the kernel ends all the rest and frees the namespaces.
"""

import contextlib
import os
import shlex
import shutil
import subprocess

import pytest

from benchmarks.launcher import COMMAND
from paddle_fast.engine import _library_cache
from tests.support import ROOT

ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # These are set aside for examples.
PATIENCE = 300  # seconds, after which a job is taken to hang

_PATH = f"{COMMAND.parent}:{os.environ['PATH']}:/usr/sbin:/sbin"
_TOOLS = {"ip": "iproute2", "unshare": "util-linux", "nsenter": "util-linux", "mount": "mount"}
_NEEDS = "two hosts need user namespaces, which root has and a system may deny to others, and veth"
_OWN_SPACES = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc"]


def _environment():
    """The hosts reach no proxy, and cannot check who owns the default cache's parent folders."""
    kept = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    return kept | {
        "PATH": _PATH,
        "PYTHONPATH": str(ROOT),
        "PADDLE_FAST_CACHE": str(_library_cache.folder()),
    }


class Host:
    """A host mounts its `disk` over the folder of both disks, which hides the other host's."""

    def __init__(self, disk, parent):
        self.disk, self._job = disk, None
        self._log = disk.parents[1] / f"host {disk.name}.log"
        self._init = subprocess.Popen(
            [*parent, *_OWN_SPACES, "sh", "-c", "echo up && exec cat"],
            env=_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )
        if (said := self._init.stdout.readline()) != "up\n":
            pytest.fail(f"{_NEEDS}: {said}{self._init.communicate()[0]}", pytrace=False)
        self.pid = self._init.pid
        self.as_its_root = ["nsenter", f"--target={self.pid}", "--user", "--preserve-credentials"]

    def _inside(self, script):
        spaces = ["--net", "--mount", f"--pid=/proc/{self.pid}/ns/pid_for_children"]
        script = f"cd {shlex.quote(str(self.disk.parent))}\n{script}"
        return [*self.as_its_root, *spaces, "bash", "-ec", script]

    def configure(self, script, stdin=subprocess.DEVNULL):
        line = self._inside(script)
        done = subprocess.run(line, env=_environment(), stdin=stdin, capture_output=True)
        if done.returncode:
            pytest.fail(f"{_NEEDS}: `{script}` said {done.stderr.decode()}", pytrace=False)

    def start(self, script, **variables):
        with self._log.open("wb") as log:
            self._job = subprocess.Popen(
                self._inside(script),
                env=_environment() | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    @property
    def output(self):
        return self._log.read_text("utf-8")

    def is_running(self):
        return self._job.poll() is None

    def wait(self):
        """The job's exit status."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._job.wait(PATIENCE)
        pytest.fail(f"host {self.disk.name} still runs after {PATIENCE} s:\n{self.output}")

    def kill(self):
        """Ends the host, which sends SIGKILL to each of its processes."""
        if self._init.returncode is None:
            self._init.communicate()
        if self._job:
            self._job.wait()


@contextlib.contextmanager
def two_hosts(disks):
    """Starts a host on each of the two `disks`, which must be alone in their parent folder."""
    for tool, package in _TOOLS.items():
        if not shutil.which(tool, path=_PATH):
            pytest.fail(f"two hosts need `{tool}`; install Debian's {package}", pytrace=False)
    with contextlib.ExitStack() as stack:
        first = Host(disks[0], ["unshare", "--user", "--map-root-user"])
        stack.callback(first.kill)
        second = Host(disks[1], first.as_its_root)
        stack.callback(second.kill)
        # The first host sees none of the second's processes, so it is handed the network as a file.
        with open(f"/proc/{second.pid}/ns/net") as network:
            first.configure("ip link add eth0 type veth peer name eth0 netns /dev/stdin", network)
        for host, address in zip((first, second), ADDRESSES, strict=True):
            host.configure(f"ip address add {address}/24 dev eth0; ip link set eth0 up")
            host.configure(f"ip link set lo up; mount --bind {host.disk.name} .")
        yield first, second
