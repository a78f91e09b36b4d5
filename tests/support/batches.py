"""A look into a model's running batch."""

import time

from paddle_fast.generation._sessions import shared_session


def state(model):
    """What the batch holds now, and counts of what it has done."""
    return shared_session(model._loaded).describe()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
