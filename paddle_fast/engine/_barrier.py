"""A barrier that notices a lost rank, over a TCP connection from each rank to rank 0.

Gloo waits only 30 s for a peer, and a launcher watches only the ranks of its own machine. Here a
rank is waited for as long as it lives, however busy it is: its kernel closes the connection when
it ends, and answers probes until then.
"""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import json
import os
import secrets
import select
import socket
import time
import weakref
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paddle.base.libpaddle import Store

# A machine that answers nothing for this many seconds counts as gone, as it does for gloo.
_TIMEOUT = 30
_PROBE_EVERY = 5
# A rank that has not connected yet may be busy or gone, and only a time limit tells which.
_CONNECT_TIMEOUT = 3600
_ADDRESS, _POSTED = "paddle_fast/barrier/address", "paddle_fast/barrier/posted"
_LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_copies() -> None:
    """Closes a forked child's copies of the sockets, which would hide the end of its parent.

    A shutdown, unlike a close, would end the parent's connections too.
    """
    for copy in _sockets:
        copy.close()


os.register_at_fork(after_in_child=_close_copies)


def _interface_address(name: str) -> str:
    """Returns the interface's first IPv4 address, or else its IPv6 address of the widest scope."""
    with socket.socket() as probe, contextlib.suppress(OSError):
        answer = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
        return socket.inet_ntoa(answer[20:24])
    with contextlib.suppress(OSError):
        rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
        for digits, index, *_, interface in sorted(rows, key=lambda row: row[3]):
            if interface == name:
                return f"{ipaddress.IPv6Address(int(digits, 16))}%{int(index, 16)}"
    raise OSError(f"GLOO_SOCKET_IFNAME is {name!r}, but no interface of that name has an address")


def _listen(host: str) -> socket.socket:
    """Listens on the first of the host's addresses that this machine has, or on the loopback."""
    for family, *_, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
        with contextlib.suppress(OSError):
            return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    return socket.create_server((_LOOPBACK, 0), backlog=socket.SOMAXCONN)


def _open_listener(world: int) -> tuple[socket.socket, str]:
    """Listens where gloo does, which the job must reach anyway. Also returns the host to call."""
    if os.environ.get("PADDLE_LOCAL_SIZE") == str(world):
        return _listen(_LOOPBACK), _LOOPBACK
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "")
    is_named = len(interface) > 1  # Paddle ignores a shorter name.
    listener = _listen(_interface_address(interface) if is_named else socket.gethostname())
    host, _ = socket.getnameinfo(listener.getsockname(), socket.NI_NUMERICHOST)
    endpoints = os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")
    first, *others = (endpoint.rpartition(":")[0] for endpoint in endpoints)
    if ipaddress.ip_address(host).is_loopback and not is_named and set(others) - {first}:
        # The other machines cannot reach this address. Gloo can still work, by calling them.
        listener.close()
        return _listen("0.0.0.0"), first
    return listener, host


def _greeting(token: str, rank: int) -> bytes:
    return f"{token}{rank:8}".encode()


def _incoming(listener: socket.socket, size: int) -> Generator[tuple[socket.socket, bytes]]:
    """Yields each new connection with its first `size` bytes. A slow one delays no other."""
    deadline, poll = time.monotonic() + _CONNECT_TIMEOUT, select.poll()
    received: dict[int, tuple[socket.socket, bytes]] = {}
    listener.setblocking(False)
    poll.register(listener, select.POLLIN)
    try:
        while (left := deadline - time.monotonic()) > 0:
            for number, _ in poll.poll(1000 * left):
                if number == listener.fileno():
                    with contextlib.suppress(BlockingIOError, ConnectionError):
                        _sockets.add(connection := listener.accept()[0])
                        received[connection.fileno()] = connection, b""
                        poll.register(connection, select.POLLIN)
                    continue
                (connection, data), more = received[number], b""
                with contextlib.suppress(OSError):
                    more = connection.recv(size - len(data))
                received[number] = connection, data + more
                if not more or len(data + more) == size:
                    poll.unregister(connection)
                    yield received.pop(number)
    finally:
        for connection, _ in received.values():
            connection.close()


def _accept(store: Store, world: int) -> dict[int, socket.socket]:
    token = secrets.token_hex(16)
    awaited, connections = {_greeting(token, rank): rank for rank in range(1, world)}, {}
    listener, host = _open_listener(world)
    _sockets.add(listener)
    port = listener.getsockname()[1]
    with listener, contextlib.closing(_incoming(listener, len(_greeting(token, 0)))) as incoming:
        store.set(_ADDRESS, json.dumps([host, port, token]))
        store.add(_POSTED, 1)
        for connection, data in incoming:
            if rank := awaited.pop(data, None):
                connections[rank] = connection
            else:
                connection.close()  # Something else has found the port.
            if not awaited:
                return connections
    late = min(awaited.values())
    raise TimeoutError(f"rank {late} has not come in {_CONNECT_TIMEOUT} s to {host}:{port}")


def _connect(store: Store, rank: int) -> socket.socket:
    started = time.monotonic()
    while not store.add(_POSTED, 0):  # Unlike a waiting `get`, this lets Ctrl-C through.
        if (waited := time.monotonic() - started) > _CONNECT_TIMEOUT:
            raise TimeoutError(f"rank 0 has not come in {_CONNECT_TIMEOUT} s")
        time.sleep(min(waited / 10, 0.05))
    host, port, token = json.loads(store.get(_ADDRESS))
    try:
        _sockets.add(connection := socket.create_connection((host, port), _TIMEOUT))
        connection.sendall(_greeting(token, rank))
    except OSError as error:
        raise ConnectionError(f"cannot connect to rank 0 at {host}:{port}: {error}") from error
    return connection


def _keep_alive(connection: socket.socket) -> None:
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_EVERY)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _PROBE_EVERY)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _TIMEOUT)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


class MonitoredBarrier:
    """Every rank makes one. Rank 0 listens until all the others have connected."""

    def __init__(self, store: Store, rank: int, world: int) -> None:
        self._peers = {0: _connect(store, rank)} if rank else _accept(store, world)
        for connection in self._peers.values():
            _keep_alive(connection)
        self._is_first = rank == 0

    def _watch(self, event: int, milliseconds: int | None) -> list[int]:
        """Returns the ranks whose connections have the poll event, or have failed."""
        poll = select.poll()
        for connection in self._peers.values():
            poll.register(connection, event)
        ready = dict(poll.poll(milliseconds))
        return [rank for rank, connection in self._peers.items() if connection.fileno() in ready]

    def _abort(self, rank: int) -> ConnectionError:
        """Shuts every connection down, so that the other ranks learn of the lost one too."""
        for connection in self._peers.values():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        return ConnectionError(
            f"rank {rank} has left the job, or its machine has not answered for {_TIMEOUT} s"
        )

    @contextlib.contextmanager
    def _connection_to(self, rank: int) -> Iterator[socket.socket]:
        try:
            yield self._peers[rank]
        except OSError:
            raise self._abort(rank) from None

    def _send_all(self) -> None:
        for rank in self._peers:
            with self._connection_to(rank) as connection:
                connection.sendall(b".", socket.MSG_NOSIGNAL)

    def _receive_all(self) -> None:
        """Waits on all connections at once, so that a slow rank does not hide a lost one."""
        awaited = set(self._peers)
        while awaited:
            for rank in self._watch(select.POLLIN, None):
                with self._connection_to(rank) as connection:
                    if not connection.recv(1):
                        raise ConnectionResetError
                awaited.discard(rank)

    def wait(self) -> None:
        """Returns when all ranks have called it. Raises ConnectionError if one never will."""
        if self._is_first:
            self._receive_all()
            self._send_all()
        else:
            self._send_all()
            self._receive_all()

    def check(self) -> None:
        """Raises ConnectionError if a rank is known to have gone. It does not wait."""
        for rank in self._watch(select.POLLRDHUP, 0):
            raise self._abort(rank)
