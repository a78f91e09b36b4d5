"""The connections on which ranks wait for each other, with threads for ranks."""

import json
import multiprocessing
import socket
import time
from concurrent.futures import Future, wait
from threading import Thread

import pytest

from paddle_fast.engine import _barrier

PATIENCE = 60  # seconds


class Store(dict):
    def set(self, key, value):
        self[key] = value

    def add(self, key, count):
        if count:
            self[key] = self.get(key, 0) + count
        return self.get(key, 0)


def begin(function, *arguments):
    """On a daemon thread, so that a call that hangs fails its test and lets the run end."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


def join(store, rank, world):
    return begin(_barrier.MonitoredBarrier, store, rank, world)


def posted(store):
    """The first rank's address and token."""
    deadline = time.monotonic() + PATIENCE
    while not store.add(_barrier._POSTED, 0) and time.monotonic() < deadline:
        time.sleep(0.01)
    host, port, *token = json.loads(store[_barrier._ADDRESS])
    return (host, port), *token


@pytest.fixture(autouse=True)
def on_the_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture
def ranks():
    store = Store()
    return [rank.result(PATIENCE) for rank in [join(store, rank, 3) for rank in range(3)]]


def end(rank):
    for link in rank._peers.values():
        link.close()


def test_nobody_leaves_a_meeting_before_the_last_has_come(ranks):
    for late in ranks:
        early = [begin(rank.wait) for rank in ranks if rank is not late]
        assert not wait(early, 0.2).done
        late.check()  # One that waits is not lost.
        for meeting in [*early, begin(late.wait)]:
            meeting.result(PATIENCE)


def test_a_lost_rank_is_noticed_while_another_is_busy_and_that_one_is_told(ranks):
    meeting = begin(ranks[0].wait)
    end(ranks[2])
    with pytest.raises(ConnectionError, match="rank 2 has left the job"):
        meeting.result(PATIENCE)
    for rank in ranks[:2]:
        with pytest.raises(ConnectionError):
            begin(rank.wait).result(PATIENCE)
        with pytest.raises(ConnectionError):
            rank.check()


def test_another_program_is_not_taken_for_a_rank_and_the_port_closes():
    store = Store()
    first = join(store, 0, 2)
    address, *_ = posted(store)
    for said in (b"", b"GET / HTTP/1.0\r\n\r\n"):
        with socket.create_connection(address) as other:
            other.sendall(said)
    ranks = [rank.result(PATIENCE) for rank in (first, join(store, 1, 2))]
    for meeting in [begin(rank.wait) for rank in ranks]:
        meeting.result(PATIENCE)
    with socket.socket() as again:
        again.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        again.bind(address)  # This fails while anything listens there.


def test_a_rank_of_another_job_is_turned_away():
    stores = Store(), Store()
    firsts = [join(store, 0, 2) for store in stores]
    (address, *_), (_, *token) = map(posted, stores)
    mixed = Store(stores[1] | {_barrier._ADDRESS: json.dumps([*address, *token])})
    with pytest.raises(ConnectionError):
        begin(join(mixed, 1, 2).result(PATIENCE).wait).result(10)
    for job in [*(join(store, 1, 2) for store in stores), *firsts]:
        job.result(PATIENCE)


def test_an_idle_caller_does_not_hold_up_a_greeting_that_comes_in_parts():
    store = Store()
    first = join(store, 0, 2)
    address, token = posted(store)
    with socket.create_connection(address, 10) as idle, socket.create_connection(address) as rank:
        greeting = _barrier._greeting(token, 1)
        rank.sendall(greeting[:5])
        assert not wait([first], 0.1).done
        rank.sendall(greeting[5:])
        first.result(10)
        assert idle.recv(1) == b""


def test_callers_do_not_extend_the_wait(monkeypatch):
    monkeypatch.setattr(_barrier, "_CONNECT_TIMEOUT", 0.5)
    store = Store()
    first = join(store, 0, 2)
    address, *_ = posted(store)
    for _ in range(100):
        with socket.socket() as other:
            other.connect_ex(address)
        if wait([first], 0.05).done:
            break
    with pytest.raises(TimeoutError, match=f"to 127.0.0.1:{address[1]}"):
        first.result(0)


def test_a_refused_rank_names_the_address():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        host, port = deaf.getsockname()
        store = Store({_barrier._POSTED: 1, _barrier._ADDRESS: json.dumps([host, port, ""])})
        with pytest.raises(ConnectionError, match=f"rank 0 at {host}:{port}: .*refused"):
            join(store, 1, 2).result(PATIENCE)


def test_only_a_job_on_several_machines_listens_on_gloos_interface(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "missing0")
    monkeypatch.setenv("PADDLE_LOCAL_SIZE", "2")
    with pytest.raises(OSError, match="GLOO_SOCKET_IFNAME is 'missing0', but no interface"):
        join(Store(), 0, 4).result(10)
    store = Store()
    first, _ = [rank.result(PATIENCE) for rank in [join(store, rank, 2) for rank in range(2)]]
    assert first._peers[1].getsockname()[0] == "127.0.0.1"


@pytest.mark.parametrize("lost", [0, 1])
def test_a_forked_child_neither_ends_its_rank_nor_hides_its_end(ranks, lost):
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(PATIENCE,))
    child.start()
    try:
        for meeting in [begin(rank.wait) for rank in ranks]:
            meeting.result(PATIENCE)
        end(ranks[lost])
        with pytest.raises(ConnectionError, match=f"rank {lost} has left the job"):
            begin(ranks[1 - lost].wait).result(10)
    finally:
        child.kill()
        child.join()


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_never_comes_is_not_awaited_for_ever(rank, monkeypatch):
    monkeypatch.setattr(_barrier, "_CONNECT_TIMEOUT", 0.1)
    with pytest.raises(TimeoutError, match=rf"rank {1 - rank} has not come in 0\.1 s"):
        join(Store(), rank, 2).result(PATIENCE)
