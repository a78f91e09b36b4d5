"""The core, cross-compiled for ARM and run by qemu-user in memory that this process shares."""

import functools
import mmap
import os
import subprocess
import weakref
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.driver import Core, HostBuffer
from custom_ops import build
from paddle_fast.engine._core import ERRORS, Call

TARGET = "aarch64-linux-gnu"
ADDRESS, BYTES = 1 << 36, 1 << 34  # Where the server maps the memory. No byte is used twice.


class _Machine:
    def __init__(self):
        self._program = build.OBJECTS.parent / "arm_server"
        with mock.patch.dict(os.environ, CXX=f"{TARGET}-g++"):
            server = build.Unit(Path(__file__).with_name("arm_server.cc"), build.cpp_command([]))
            units = [*build.cpu_units(with_cuda=False), server]
            objects = map(str, build.compile_all(units))
            build.refuse_warnings(units)
            build.run(
                [*build.compiler(), *objects, "-pthread", "-rdynamic", "-o", str(self._program)]
            )
        self._file = os.memfd_create("arm")
        os.ftruncate(self._file, BYTES)
        self._memory, self._used, self._servers = mmap.mmap(self._file, BYTES), 0, {}

    def take(self, size):
        """Returns an array of unused shared bytes, and its address in the server."""
        first, length = self._used, -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        self._used += length
        array = np.frombuffer(self._memory, np.uint8, size, first)
        weakref.finalize(array, self._memory.madvise, mmap.MADV_REMOVE, first, length)
        return array, ADDRESS + first

    def server(self):
        """Returns a server whose environment has the present PADDLE_FAST variables."""
        settings = frozenset(item for item in os.environ.items() if "PADDLE_FAST" in item[0])
        if settings not in self._servers:
            command = ["qemu-aarch64", "-L", f"/usr/{TARGET}", self._program]
            self._servers[settings] = subprocess.Popen(
                [*command, *map(str, [self._file, ADDRESS, BYTES])],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | {"PADDLE_FAST_ISA": "neon"},
                pass_fds=[self._file],
            )
        return self._servers[settings]


_machine = functools.cache(_Machine)


class _SharedBuffer(HostBuffer):
    def _memory(self, size):
        return _machine().take(size)


class ArmCore(Core):
    def __init__(self):
        super().__init__(library=None)

    def _buffer(self, shape, dtype):
        return _SharedBuffer(shape, dtype)

    def _run(self, function, model, weights, request, inputs, allocate):
        def put(data):
            return self.put(np.frombuffer(data, np.uint8))

        texts = [put(text.encode() + b"\0") for text in (model, request)]
        lists = [put(b"".join(bytes(b.tensor) for b in group)) for group in (weights, inputs)]
        call = put(Call(*(b.pointer for b in texts + lists), len(weights), len(inputs), -1))
        server = _machine().server()

        def ask(*words):
            print(*words, file=server.stdin, flush=True)
            kind, *numbers = server.stdout.readline().split()
            return kind, *map(int, numbers)

        answer = ask(function, call.pointer)
        while answer[0] == "allocate":
            answer = ask(allocate(answer[1], answer[2], answer[3:]) or 0)
        if answer[1] != 0:
            raise ERRORS[answer[1]](Call.from_buffer_copy(call.read()).message.decode())
