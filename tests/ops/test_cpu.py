"""Each CPU rewrite equals its plain form, and is lowered only for a CPU."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from nighthaze_jax.models.architectures import get_architecture, get_param_shapes, make_apply_fn
from nighthaze_jax.ops.convolution import convolve_valid, convolve_valid_plain
from nighthaze_jax.ops.dense import apply_dense, apply_dense_plain
from nighthaze_jax.ops.image import (
    filter_separable_plain,
    gaussian_blur,
)
from nighthaze_jax.runtime.execution import ExecutionSettings
from nighthaze_jax.runtime.platforms import Platform


class Case(NamedTuple):
    rewrite_name: str
    operation: Callable
    plain: Callable
    shapes: list[tuple[int, ...]]
    tolerance: float = 1e-5


def make_case(rewrite_name, operation, plain, shapes, tolerance=1e-5, **options):
    bound = (functools.partial(function, **options) for function in (operation, plain))
    return Case(rewrite_name, *bound, shapes, tolerance)


def blur_with_dense_matrices(images):
    matrices = (
        ndimage.gaussian_filter1d(np.eye(side), 1.0, mode="constant") for side in images.shape[1:3]
    )
    return filter_separable_plain(images, *(m / m.sum(axis=1, keepdims=True) for m in matrices))


CASES = [
    make_case(
        "convolve_winograd", convolve_valid, convolve_valid_plain, [(2, 25, 22, 48), (3, 3, 48, 64)]
    ),
    make_case(
        "apply_dense_bfloat16",
        apply_dense,
        apply_dense_plain,
        [(2, 5, 16), (16, 8), (8,)],
        tolerance=1e-2,
        dtype=jnp.bfloat16,
    ),
    make_case(
        "filter_separable_banded",
        functools.partial(gaussian_blur, sigma=1.0),
        blur_with_dense_matrices,
        [(2, 64, 70, 3)],
    ),
]
parametrize_cases = pytest.mark.parametrize("case", CASES, ids=lambda case: case.rewrite_name)


def sample_arguments(case):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in case.shapes]


def add_gradients(function):
    def compute_output_and_gradients(*arguments):
        output, vjp = jax.vjp(function, *arguments)
        cotangent = np.random.default_rng(1).standard_normal(output.shape).astype(output.dtype)
        return output, *vjp(cotangent)

    return jax.jit(compute_output_and_gradients)


def lower_with_locations(platform_name, jitted, *arguments):
    """Returns StableHLO text that names the source file and function of every operation."""
    lowered = jitted.trace(*arguments).lower(lowering_platforms=(platform_name,))
    return lowered.as_text(debug_info=True)


def find_cpu_modules(program):
    return set(re.findall(r"ops/cpu/(\w+)\.py", program))


@parametrize_cases
def test_rewrite_matches_plain_output_and_gradients(case):
    arguments = sample_arguments(case)
    with jax.default_matmul_precision("highest"):
        results = [add_gradients(f)(*arguments) for f in (case.operation, case.plain)]
    for actual, expected in zip(*results, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        actual, expected = np.asarray(actual, float), np.asarray(expected, float)
        assert np.linalg.norm(actual - expected) < case.tolerance * np.linalg.norm(expected)


@parametrize_cases
def test_rewrite_is_lowered_only_for_cpu(case):
    jitted, arguments = add_gradients(jax.vmap(case.operation)), sample_arguments(case)
    batched = [argument[None] for argument in arguments]
    cpu_program = lower_with_locations("cpu", jitted, *batched)
    assert case.rewrite_name in cpu_program
    assert find_cpu_modules(cpu_program)
    for platform_name in ("cuda", "tpu"):
        program = lower_with_locations(platform_name, jitted, *batched)
        assert case.rewrite_name not in program
        assert not find_cpu_modules(program)


@pytest.mark.parametrize(
    ("name", "cpu_modules"),
    [
        ("vit_tiny", {"dense"}),
        ("compact", {"convolution", "dense", "image"}),
        ("fog", {"convolution"}),
    ],
)
def test_model_contains_rewrites_only_on_cpu(name, cpu_modules):
    module = get_architecture(name).clone(depth=1)
    module = ExecutionSettings(Platform("tpu")).configure_module(module)
    arguments = get_param_shapes(module, 64), jax.ShapeDtypeStruct((64, 64, 64, 3), np.float32)
    jitted = jax.jit(make_apply_fn(module))
    assert find_cpu_modules(lower_with_locations("cpu", jitted, *arguments)) == cpu_modules
    for platform_name in ("cuda", "tpu"):
        program = lower_with_locations(platform_name, jitted, *arguments)
        assert not find_cpu_modules(program)
        assert "optimization_barrier" not in program
