"""Products as the CPU runs them in training, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from precision_lab.devices.compiler import get_backend
from precision_lab.transforms import cpu_products
from precision_lab.transforms.sharding import with_quick_products

# A layer's three; vectors; an outer product; and two that are left as they are.
PRODUCTS = ["abk,nk->abn", "abk,kn->abn", "jkm,jkn->mn", "k,k->", "a,n->an", "akb,kn->abn", "jka,kjn->an"]
SIZES = {"a": 3, "b": 5, "j": 2, "k": 160, "m": 48, "n": 64}


@pytest.mark.parametrize(
    ("dtype", "is_lacking"), [("float32", False), ("float16", False), ("bfloat16", False), ("bfloat16", True)]
)
@pytest.mark.heavy
def test_a_product_is_summed_in_fp32_and_rounded_once(dtype, is_lacking, monkeypatch):
    monkeypatch.setattr(cpu_products, "lacks_bf16_products", lambda: is_lacking)
    rng, backend, dtype = np.random.default_rng(0), get_backend(), jnp.dtype(dtype)
    sides = [spec.partition("->")[0].split(",") for spec in PRODUCTS]
    # Whole numbers, whose sums FP32 holds exactly in any order, and 16 bits do not.
    pairs = [[rng.integers(-9, 30, [SIZES[axis] for axis in side]).astype(dtype) for side in pair] for pair in sides]

    def product(a, b, left, right):
        summed = [axis for axis in left if axis in right]
        numbers = (tuple(map(left.index, summed)), tuple(map(right.index, summed))), ((), ())
        return jax.lax.dot_general(a, b, numbers, precision="highest").astype(np.float32)

    def products(pairs):
        return [product(*pair, *axes) for pair, axes in zip(pairs, sides, strict=True)]

    for found, spec, pair in zip(
        backend.jit(with_quick_products(backend, products))(pairs), PRODUCTS, pairs, strict=True
    ):
        assert_array_equal(found, np.float32(np.einsum(spec, *map(np.float64, pair)).astype(dtype)), spec)
