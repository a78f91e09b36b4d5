"""A connection from each rank to the first, on which ranks wait for each other.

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
from typing import Any

# The seconds after which a machine that answers nothing counts as gone: as many as gloo gives it.
_SILENCE = 30
_PROBE_EVERY = 5
# A rank that has not connected yet may be busy or gone, and only a limit tells which.
_FIRST_WAIT = 3600
_ADDRESS, _POSTED = "paddle_fast/barrier/address", "paddle_fast/barrier/posted"
_LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_copies() -> None:
    """A forked child's would hide its rank's end. A shutdown would hang up for the rank too."""
    for copy in _sockets:
        copy.close()


os.register_at_fork(after_in_child=_close_copies)


def _interface_address(name: str) -> str:
    """Its first IPv4 address, or else its IPv6 address of the widest scope."""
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
    """On the first of its addresses that this machine has, or else on the loopback."""
    for family, *_, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
        with contextlib.suppress(OSError):
            return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    return socket.create_server((_LOOPBACK, 0), backlog=socket.SOMAXCONN)


def _open_door(world: int) -> tuple[socket.socket, str]:
    """Listens where gloo does, which the job must reach anyway. Also returns the host to call."""
    if os.environ.get("PADDLE_LOCAL_SIZE") == str(world):
        return _listen(_LOOPBACK), _LOOPBACK
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "")
    is_named = len(interface) > 1  # Paddle ignores a shorter name.
    door = _listen(_interface_address(interface) if is_named else socket.gethostname())
    host, _ = socket.getnameinfo(door.getsockname(), socket.NI_NUMERICHOST)
    endpoints = os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")
    first, *others = (endpoint.rpartition(":")[0] for endpoint in endpoints)
    if ipaddress.ip_address(host).is_loopback and not is_named and set(others) - {first}:
        door.close()  # Gloo can work even so, as it may call the other machines from here.
        return _listen("0.0.0.0"), first
    return door, host


def _greeting(token: str, rank: int) -> bytes:
    return f"{token}{rank:8}".encode()


def _callers(door: socket.socket, size: int) -> Generator[tuple[socket.socket, bytes], None, None]:
    """Each with its first `size` bytes, until the time is up. A slow one holds up no other."""
    deadline, poll = time.monotonic() + _FIRST_WAIT, select.poll()
    heard: dict[int, tuple[socket.socket, bytes]] = {}
    door.setblocking(False)
    poll.register(door, select.POLLIN)
    try:
        while (left := deadline - time.monotonic()) > 0:
            for number, _ in poll.poll(1000 * left):
                if number == door.fileno():
                    with contextlib.suppress(BlockingIOError, ConnectionError):
                        _sockets.add(link := door.accept()[0])
                        heard[link.fileno()] = link, b""
                        poll.register(link, select.POLLIN)
                    continue
                (link, said), more = heard[number], b""
                with contextlib.suppress(OSError):
                    more = link.recv(size - len(said))
                heard[number] = link, said + more
                if not more or len(said + more) == size:
                    poll.unregister(link)
                    yield heard.pop(number)
    finally:
        for link, _ in heard.values():
            link.close()


def _accept(store: Any, world: int) -> dict[int, socket.socket]:
    token = secrets.token_hex(16)
    awaited, links = {_greeting(token, rank): rank for rank in range(1, world)}, {}
    door, host = _open_door(world)
    _sockets.add(door)
    port = door.getsockname()[1]
    with door, contextlib.closing(_callers(door, len(_greeting(token, 0)))) as callers:
        store.set(_ADDRESS, json.dumps([host, port, token]))
        store.add(_POSTED, 1)
        for link, said in callers:
            if rank := awaited.pop(said, None):
                links[rank] = link
            else:
                link.close()  # Something else has found the port.
            if not awaited:
                return links
    late = min(awaited.values())
    raise TimeoutError(f"rank {late} has not come in {_FIRST_WAIT} s to {host}:{port}")


def _connect(store: Any, rank: int) -> socket.socket:
    started = time.monotonic()
    while not store.add(_POSTED, 0):  # Unlike a waiting `get`, this lets Ctrl-C through.
        if (waited := time.monotonic() - started) > _FIRST_WAIT:
            raise TimeoutError(f"rank 0 has not come in {_FIRST_WAIT} s")
        time.sleep(min(waited / 10, 0.05))
    host, port, token = json.loads(store.get(_ADDRESS))
    try:
        _sockets.add(link := socket.create_connection((host, port), _SILENCE))
        link.sendall(_greeting(token, rank))
    except OSError as error:
        raise ConnectionError(f"cannot connect to rank 0 at {host}:{port}: {error}") from error
    return link


def _keep_alive(link: socket.socket) -> None:
    link.settimeout(None)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_EVERY)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _PROBE_EVERY)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _SILENCE)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


class MonitoredBarrier:
    """Every rank makes one. The first listens until all have connected."""

    def __init__(self, store: Any, rank: int, world: int) -> None:
        self._links = {0: _connect(store, rank)} if rank else _accept(store, world)
        for link in self._links.values():
            _keep_alive(link)
        self._is_first = rank == 0

    def _watch(self, event: int, milliseconds: int | None) -> list[int]:
        """The ranks whose connections have the event, or have failed."""
        poll = select.poll()
        for link in self._links.values():
            poll.register(link, event)
        ready = dict(poll.poll(milliseconds))
        return [rank for rank, link in self._links.items() if link.fileno() in ready]

    def _lose(self, rank: int) -> ConnectionError:
        """Hangs up on all, so that the ranks that are connected only to this one learn it too."""
        for link in self._links.values():
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
        return ConnectionError(
            f"rank {rank} has left the job, or its machine has not answered for {_SILENCE} s"
        )

    @contextlib.contextmanager
    def _link_to(self, rank: int) -> Iterator[socket.socket]:
        try:
            yield self._links[rank]
        except OSError:
            raise self._lose(rank) from None

    def _tell_all(self) -> None:
        for rank in self._links:
            with self._link_to(rank) as link:
                link.sendall(b".", socket.MSG_NOSIGNAL)

    def _hear_all(self) -> None:
        """Listens to all at once, so that a slow rank does not hide a lost one."""
        awaited = set(self._links)
        while awaited:
            for rank in self._watch(select.POLLIN, None):
                with self._link_to(rank) as link:
                    if not link.recv(1):
                        raise ConnectionResetError
                awaited.discard(rank)

    def wait(self) -> None:
        """Returns when all ranks have called it. Raises ConnectionError if one never will."""
        if self._is_first:
            self._hear_all()
            self._tell_all()
        else:
            self._tell_all()
            self._hear_all()

    def check(self) -> None:
        """Raises ConnectionError if a rank is known to have gone. It does not wait."""
        for rank in self._watch(select.POLLRDHUP, 0):
            raise self._lose(rank)
