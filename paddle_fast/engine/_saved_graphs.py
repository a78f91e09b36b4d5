"""Registers the ops when Paddle is about to open a saved graph, and checks an export's files.

Paddle 3 ends the process on an op that it does not know. Importing this module does not import
Paddle, and a program that opens no such graph compiles nothing.
"""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from ..base._wrapping import after, before

_OUR_OPS = re.compile(rb"fusion_(?:decoding|decoder|forward|score|cache)")


def _prepare_for(graph: bytes) -> None:
    from paddle.base.framework import OpProtoHolder

    from ._library import load_ops

    # If the caller has loaded an op library by hand, Paddle knows the ops already.
    known = OpProtoHolder.instance().op_proto_map
    if any(name.decode() not in known for name in set(_OUR_OPS.findall(graph))):
        load_ops()


def _prepare_for_file(path: str | os.PathLike[str], *_: object, **__: object) -> None:
    from . import _checksums

    if not os.path.isfile(path):  # Paddle reports a missing file.
        return
    graph = Path(path)
    if graph.stem == "model" and _checksums.are_due(graph.parent):
        _checksums.check(graph.parent)
    _prepare_for(graph.read_bytes())


def _prepare_for_config(config: Any, *_: object, **__: object) -> None:
    if config.model_from_memory():
        return
    path = config.prog_file()
    # Given a folder and a prefix, Paddle 2 holds them as if they were the two files.
    _prepare_for_file(
        Path(path, f"{config.params_file()}.pdmodel") if os.path.isdir(path) else path
    )


def _prepare_for_buffer(config: object, graph: str | bytes, *_: object) -> None:
    _prepare_for(graph.encode() if isinstance(graph, str) else graph)


def _wrap_loaders() -> None:
    import paddle
    from paddle.jit import translated_layer

    if hasattr(paddle.base.core, "deserialize_pir_program"):
        for core in {paddle.base.core, paddle.base.libpaddle}:
            before(core, "deserialize_pir_program", _prepare_for_file)
    before(translated_layer, "_load_program_desc", _prepare_for_file)
    program: Any = paddle.base.framework.Program
    before(program, "parse_from_string", lambda binary_str: _prepare_for(binary_str))
    program.parse_from_string = staticmethod(program.parse_from_string)
    for method in ("__init__", "set_model", "set_prog_file"):
        after(paddle.inference.Config, method, _prepare_for_config)
    after(paddle.inference.Config, "set_model_buffer", _prepare_for_buffer)


class _AfterPaddle:
    """An import hook that lets Paddle be imported as usual, and then wraps its graph loaders."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "paddle":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (other.find_spec(name, path, target) for other in others)), None)
        if spec is not None and spec.loader is not None:
            self._loader, spec.loader = spec.loader, self  # type: ignore[assignment]
        return spec

    def __getattr__(self, name: str) -> object:
        """Passes other requests, such as those for data files, on to Paddle's own loader."""
        return getattr(object.__getattribute__(self, "_loader"), name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        sys.meta_path.remove(self)
        _wrap_loaders()


@functools.cache
def watch_loaders() -> None:
    """Wraps Paddle's graph loaders now, or as soon as Paddle has been imported."""
    if sys.modules.get("paddle") is None:
        sys.meta_path.insert(0, _AfterPaddle())
    else:
        _wrap_loaders()
