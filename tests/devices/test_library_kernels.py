"""Products of small integers, which FP32 sums exactly in any order, so that NumPy knows every bit of the result.

An accelerator picks its kernels by shape, so there the shapes are a model's.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from precision_lab.devices import compiler
from precision_lab.devices.canaries import product
from precision_lab.devices.contraction import jit_with
from precision_lab.numerics.formats import BF16, FP16

IS_CPU = jax.default_backend() == "cpu"
SHAPES = [(64, 512, 64)] if IS_CPU else [(1, 4096, 4096), (16, 12_288, 256), (80, 576, 1536), (2048, 4096, 1024)]
LIBRARIES = [{}] if IS_CPU else [{}, {"xla_gpu_enable_triton_gemm": False}]

FOLLOWERS = [
    lambda y, c: y.astype(np.float32),
    lambda y, c: y * y.dtype.type(0.3),
    lambda y, c: y + c,
    lambda y, c: y + c[0],
]


@pytest.mark.parametrize("library", LIBRARIES, ids=lambda options: "cublas" if options else "any")
@pytest.mark.parametrize("fmt", [BF16, FP16], ids=str)
@pytest.mark.parametrize(("rows", "inner", "columns"), SHAPES)
def test_a_product_is_rounded_once_and_before_what_follows(rows, inner, columns, fmt, library):
    rng, count = np.random.default_rng(0), len(FOLLOWERS)
    a, b = rng.integers(-15, 16, (count, rows, inner)), rng.integers(-15, 16, (count, inner, columns))
    a, b, c = (x.astype(fmt.dtype) for x in (a, b, rng.integers(-99, 100, (rows, columns))))
    exact = a.astype(np.float32) @ b.astype(np.float32)
    assert (exact.astype(fmt.dtype) != exact).any()

    def program(a, b, c):
        return [follow(product(*pair), c) for follow, *pair in zip(FOLLOWERS, a, b, strict=True)]

    found = jit_with({**compiler.get_backend().options, **library}, program)(list(a), list(b), c)
    for follow, own, y in zip(FOLLOWERS, found, exact.astype(fmt.dtype), strict=True):
        np.testing.assert_array_equal(np.float32(own), np.float32(follow(y, c)))


@pytest.mark.parametrize("fmt", [BF16, FP16], ids=str)
def test_so_is_a_convolution(fmt):
    rng = np.random.default_rng(0)
    images, kernel, bias = (
        rng.integers(-15, 16, shape).astype(fmt.dtype) for shape in ((4, 128, 9, 9), (64, 128, 3, 3), (64, 1, 1))
    )
    patches = np.lib.stride_tricks.sliding_window_view(images.astype(np.float32), (3, 3), (2, 3))
    rounded = np.einsum("nchwij,ocij->nohw", patches, kernel.astype(np.float32), optimize=True).astype(fmt.dtype)

    def layer(images, kernel, bias):
        return jnp.maximum(jax.lax.conv(images, kernel, (1, 1), "VALID", "highest") + bias, 0)

    np.testing.assert_array_equal(
        np.float32(compiler.jit(layer)(images, kernel, bias)), np.float32(rounded + bias).clip(0)
    )
