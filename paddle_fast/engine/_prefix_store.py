"""Gives each gloo group its own keys in the job's store, as torch's PrefixStore does.

Paddle's gloo groups all post their addresses under the same keys, and read each other's. Its store
can neither delete a key nor be subclassed. So the group gets a client whose requests come to a
thread of this process, which passes them on under other keys.
"""

from __future__ import annotations

import contextlib
import functools
import socket
import struct
import threading
from collections.abc import Iterator

import paddle
import paddle.distributed as dist

# A request is a command, a key and, to set it, a value. Keys and values follow their sizes.
_COMMAND, _SIZE = struct.Struct("i"), struct.Struct("N")
_GET, _SET, _WAIT = map(_COMMAND.pack, (1, 3, 4))
_PRESENT = _COMMAND.pack(1)


def _forward(connection: socket.socket, store: paddle.base.libpaddle.Store, prefix: str) -> None:
    """Serves the client until it closes. A failure here closes the socket, so the client raises."""
    wait_for = functools.cache(store.get)  # Gloo sets a key once, and asks for it three times.
    with connection, connection.makefile("rb") as requests:

        def field() -> bytes:
            return requests.read(*_SIZE.unpack(requests.read(_SIZE.size)))

        while command := requests.read(_COMMAND.size):
            if command not in (_GET, _SET, _WAIT):
                raise RuntimeError(
                    f"the store of Paddle {paddle.__version__} got the command {command!r}; gloo "
                    "must only get, set and wait"
                )
            key = prefix + field().decode()
            if command == _SET:
                store.set(key, field())  # type: ignore[arg-type]
            else:
                value = wait_for(key)
                connection.sendall(_PRESENT if command == _WAIT else _SIZE.pack(len(value)) + value)


@contextlib.contextmanager
def under(prefix: str) -> Iterator[None]:
    """A group that is made within this block has its keys under the prefix."""
    whole = dist.collective._default_store
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # With a world size of 0 the constructor sends nothing, so it needs no answer yet.
        client = paddle.base.core.TCPStore(*listener.getsockname(), False, 0)  # type: ignore[call-arg]
        connection, _ = listener.accept()
    connection.settimeout(None)  # The program may have set a default.
    threading.Thread(target=_forward, args=(connection, whole, prefix), daemon=True).start()
    dist.collective._set_default_store(client)
    try:
        yield
    finally:
        dist.collective._set_default_store(whole)
