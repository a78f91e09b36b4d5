"""Finds the names of the parameters that a static program, legacy or PIR, holds and writes."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import paddle

# For each program: its number of ops when it was read, and the result of `held_and_written`.
_cache: weakref.WeakKeyDictionary[Any, tuple[int, set[str], set[str]]]
_cache = weakref.WeakKeyDictionary()


def _ops(block: Any) -> Iterator[Any]:
    for op in block.ops:
        yield op
        for inner in op.blocks():
            yield from _ops(inner)


def _names(value: Any) -> Iterator[str]:
    """Yields the name of each parameter in a PIR value, which may be a list of values."""
    op = value.get_defining_op()
    if op is not None and op.name() == "builtin.parameter":
        yield op.attrs()["parameter_name"]
    elif op is not None and op.name() == "builtin.combine":
        for listed in op.operands_source():
            yield from _names(listed)


def written_by(program: Any) -> set[str]:
    if isinstance(program, paddle.base.framework.Program):
        ops = (op for block in program.blocks for op in block.ops)
        return {name for op in ops for name in op.output_arg_names}
    return {
        name
        for op in _ops(program.global_block())
        if op.name().endswith("_") and op.name() != "pd_op.share_data_"
        for operand in paddle.base.core.pir.get_op_inplace_info(op).values()
        for name in _names(op.operand_source(operand))
    }


def _held_by(program: Any) -> set[str]:
    if isinstance(program, paddle.base.framework.Program):
        return set(program.global_block().vars)
    return {value.name for value in program.global_block().all_parameters()}


def held_and_written(program: Any) -> tuple[set[str], set[str]]:
    """The result is cached until ops are added to the program."""
    if isinstance(program, paddle.static.CompiledProgram):
        program = program._program or paddle.base.framework.IrGraph(program._graph).to_program()
    size = len(program.global_block().ops)
    if _cache.get(program, [None])[0] != size:
        _cache[program] = size, _held_by(program), written_by(program)
    return _cache[program][1:]
