"""The FLOPs and the temporary memory of a jaxpr."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

_MATMUL_PRIMITIVES = ("dot_general", "conv_general_dilated")
_UNFUSED_PRIMITIVES = (*_MATMUL_PRIMITIVES, "scan", "optimization_barrier")
_VIEW_PRIMITIVES = ("reshape", "transpose", "squeeze", "copy", "stop_gradient")


@dataclasses.dataclass(eq=False)
class _Value:
    equation: core.JaxprEqn | None  # None for an argument.
    operands: list[_Value]
    bytes: int


def count_bytes(tree: Any) -> int:
    """Returns the total size of a tree of arrays or shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def count_flops(jaxpr: core.Jaxpr) -> int:
    """Returns the FLOPs of the matmuls and convolutions that the results depend on."""
    total = 0
    for equation in {
        id(value.operands): value.equation for value in _build_graph(jaxpr)[0]
    }.values():
        assert equation
        name, params = equation.primitive.name, equation.params
        if name == "scan":
            total += params["length"] * count_flops(params["jaxpr"].jaxpr)
        elif name in _MATMUL_PRIMITIVES:
            rhs_shape, output_shape = (
                _get_shape(var) for var in (equation.invars[1], equation.outvars[0])
            )
            if name == "dot_general":
                contraction_size = math.prod(
                    rhs_shape[axis] for axis in params["dimension_numbers"][0][1]
                )
            else:
                contraction_size = (
                    math.prod(rhs_shape) // rhs_shape[params["dimension_numbers"].rhs_spec[0]]
                )
                contraction_size //= math.prod(
                    params["lhs_dilation"]
                )  # The inserted zeros cost nothing.
            total += 2 * contraction_size * math.prod(output_shape)
    return total


def estimate_temp_bytes(jaxpr: core.Jaxpr, fused_attention: bool) -> int:
    """Returns the peak size of live intermediate arrays, assuming that elementwise ops are fused.

    Results do not count, because a step's results reuse the buffers of its donated arguments.
    With `fused_attention`, attention logits and weights do not count either.
    """
    values, results = _build_graph(jaxpr)
    materialized = {
        _get_base_value(x)
        for value in values
        if _get_primitive_name(value) in _UNFUSED_PRIMITIVES
        for x in value.operands
    }
    materialized |= {
        value
        for value in values
        if _get_primitive_name(value).startswith((*_UNFUSED_PRIMITIVES, "reduce_"))
    }
    materialized |= results

    # Each consumer recomputes a fused value from the materialized values that it depends on.
    sources: dict[_Value, set[_Value]] = collections.defaultdict(set)
    last_read = {}
    for position, value in enumerate(values):
        read = set().union(*(sources[operand] for operand in value.operands))
        sources[value] = {value} if value in materialized else read
        if value in materialized:
            last_read.update(dict.fromkeys({value, *read}, position))

    byte_deltas = [0] * (len(values) + 1)
    for position, value in enumerate(values):
        assert value.equation
        if _get_primitive_name(value) == "scan" and not byte_deltas[position]:
            body_bytes = estimate_temp_bytes(value.equation.params["jaxpr"].jaxpr, fused_attention)
            byte_deltas[position] += body_bytes
            byte_deltas[position + 1] -= body_bytes
        is_free = value in results or (fused_attention and _is_attention(value))
        if value in materialized and not is_free:
            byte_deltas[position] += value.bytes
            byte_deltas[last_read[value] + 1] -= value.bytes
    return max(itertools.accumulate(byte_deltas))


def _build_graph(jaxpr: core.Jaxpr) -> tuple[list[_Value], set[_Value]]:
    """Returns the live values in program order, and the results."""
    values: list[_Value] = []
    results = set(_inline_jaxpr(jaxpr, [_Value(None, [], 0) for _ in jaxpr.invars], values))
    live = set(results)
    for value in reversed(values):
        if value in live:
            live.update(value.operands)
    return [value for value in values if value in live], results


def _inline_jaxpr(
    jaxpr: core.Jaxpr, arguments: Sequence[_Value], values: list[_Value]
) -> list[_Value]:
    environment: dict[Any, _Value] = dict(zip(jaxpr.invars, arguments, strict=True))

    def get_values(variables: Sequence[Any]) -> Iterator[_Value]:
        for var in variables:
            constant = isinstance(var, core.Literal) or var not in environment
            yield _Value(None, [], 0) if constant else environment[var]

    for equation in jaxpr.eqns:
        operands = list(get_values(equation.invars))
        inner_jaxpr = equation.params.get("jaxpr") or equation.params.get("call_jaxpr")
        if equation.params.get("branches_platforms"):  # The last branch is the accelerators'.
            inner_jaxpr, operands = equation.params["branches"][-1], operands[1:]
        if inner_jaxpr and equation.primitive.name != "scan":
            outputs = _inline_jaxpr(getattr(inner_jaxpr, "jaxpr", inner_jaxpr), operands, values)
        else:
            outputs = [_Value(equation, operands, count_bytes(v.aval)) for v in equation.outvars]
            values += outputs
        environment.update(zip(equation.outvars, outputs, strict=True))
    return list(get_values(jaxpr.outvars))


def _get_primitive_name(value: _Value) -> str:
    return value.equation.primitive.name if value.equation else ""


def _get_shape(var: Any) -> tuple[int, ...]:
    return var.aval.shape


def _get_base_value(value: _Value) -> _Value:
    return (
        _get_base_value(value.operands[0])
        if _get_primitive_name(value) in _VIEW_PRIMITIVES
        else value
    )


def _is_attention(value: _Value) -> bool:
    """Returns whether `value` is [n, heads, length, length], which a fused kernel never stores."""
    shape = _get_shape(value.equation.outvars[0]) if value.equation else ()
    return len(shape) == 4 and shape[1] != shape[2] == shape[3]  # Feature maps are square.
