"""The session in which a model's calls share their steps. It is opened by the first call."""

from __future__ import annotations

import os
from weakref import WeakKeyDictionary

from ..engine._calls import open_session
from ..engine._session import Session
from ._loaded import Loaded

_shared: WeakKeyDictionary[Loaded, Session] = WeakKeyDictionary()

# The threads that were in a session are gone in a forked child, so it starts afresh.
os.register_at_fork(after_in_child=_shared.clear)


def new_session(model: Loaded) -> Session:
    smaller = model.draft if isinstance(model.draft, Loaded) else None
    draft = (smaller.description, smaller.weights) if smaller else None
    return open_session(model.description, model.weights, model.threads, model.draft is True, draft)


def shared_session(model: Loaded) -> Session:
    return _shared.get(model) or _shared.setdefault(model, new_session(model))


def session_for_call(model: Loaded) -> Session:
    """The ranks of a split model must run the same rows, so each of its calls runs apart.

    So does a call from a signal handler, whose thread may be in the middle of the batch's step.
    """
    if not model.profile.split and not (session := shared_session(model)).is_waited_for_here:
        return session
    return new_session(model)
