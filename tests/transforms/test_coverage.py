"""Every product runs in the regime, forward and backward, and what does not is said."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from jax.extend import core
from jax.interpreters import mlir
from numpy.testing import assert_allclose, assert_array_equal

import precision_lab as pl
from precision_lab.transforms.primitives import Kind, kind_of
from tests.functions import NARROW, distance, judged, normal, run

SIZES = np.array([3, 0, 5], np.int32)
BY_GROUP = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])

# Each with the shapes of its weights and its input.
PRODUCTS = {
    "ragged": (lambda w, x: lax.ragged_dot(x, w, SIZES), (3, 32, 4), (8, 32)),
    "batched": (lambda w, x: jnp.einsum("eti,eio->eto", x, w), (3, 32, 4), (3, 5, 32)),
    "grouped convolution": (
        lambda w, x: lax.conv_general_dilated(x, w, (1,), "VALID", feature_group_count=2),
        (4, 4, 3),
        (2, 8, 9),
    ),
    "transposed convolution": (lambda w, x: lax.conv_transpose(x, w, (2,), "VALID"), (3, 8, 4), (2, 5, 8)),
}
each_product = pytest.mark.parametrize(("product", "weights", "inputs"), PRODUCTS.values(), ids=PRODUCTS)


def with_gradients(fn, w, x, cotangent):
    y, pullback = jax.vjp(fn, w, x)
    return y, *pullback(cotangent)


def operands(product, weights, inputs):
    w, x = normal(0, *weights), normal(1, *inputs)
    return w, x, normal(2, *jax.eval_shape(product, w, x).shape)


def rounded(arrays, dtype):
    return [np.asarray(x).astype(dtype).astype(np.float32) for x in arrays]


@each_product
@pytest.mark.parametrize("regime", NARROW)
@pytest.mark.heavy
def test_all_three_products_round_their_operands_and_result(regime, product, weights, inputs):
    arrays = operands(product, weights, inputs)
    expected = rounded(with_gradients(product, *rounded(arrays, NARROW[regime])), NARROW[regime])
    found = pl.jit(lambda *arrays: with_gradients(pl.autocast(product, regime), *arrays))(*arrays)
    for y, by_hand, exact in zip(found, expected, with_gradients(product, *arrays), strict=True):
        assert distance(y, by_hand) < distance(y, exact) / 5  # the order of a sum may still turn a last digit


@pytest.mark.parametrize("regime", NARROW)
def test_a_product_that_is_ragged_along_its_sum_is_rounded(regime):  # JAX has no gradient for it
    def product(w, x):
        return lax.ragged_dot_general(x, w, SIZES, BY_GROUP)

    arrays = normal(0, 8, 4), normal(1, 8, 6)
    (expected,) = rounded([product(*rounded(arrays, NARROW[regime]))], NARROW[regime])
    assert_array_equal(run(product, regime, *arrays), expected)


@each_product
@pytest.mark.heavy
def test_all_three_products_take_a_recipe(product, weights, inputs):
    arrays, regime = (
        operands(product, weights, inputs),
        {"base": "fp32", "rules": [{"role": "matmul", "recipe": "e5m2"}]},
    )
    expected = with_gradients(product, *rounded(arrays, ml_dtypes.float8_e5m2))
    found = pl.jit(lambda *arrays: with_gradients(pl.autocast(product, regime), *arrays))(*arrays)
    for y, by_hand in zip(found, expected, strict=True):
        assert_allclose(y, by_hand, atol=1e-5)


@pytest.mark.parametrize("regime", ["fp8", "mxfp8", "nvfp4"])
@pytest.mark.heavy
def test_each_expert_of_a_ragged_product_is_scaled_as_a_layer_of_its_own(regime):
    w, x = normal(0, 2, 32, 4) * np.float32([1, 2**-14])[:, None, None], np.tile(normal(1, 4, 32), (2, 1))
    grouped = run(lambda w, x: lax.ragged_dot(x, w, jnp.array([4, 4])), regime, w, x)
    assert_allclose(grouped[4:], run(lambda w, x: x @ w, regime, w[1], x[4:]), rtol=2**-7)


@pytest.mark.parametrize(
    ("product", "w", "x"),
    [
        (lambda w, x: lax.ragged_dot(x, w, jnp.array([1, 1])), (2, 4096, 1), (2, 4096)),
        (lambda w, x: lax.conv_general_dilated(x, w, (1,), "VALID", feature_group_count=2), (2, 64, 64), (1, 128, 64)),
    ],
    ids=["ragged", "grouped convolution"],
)
def test_a_narrow_accumulator_stalls_in_every_product(product, w, x):
    regime = {"base": "fp16_pure", "accumulate_every": 1}
    assert_array_equal(run(product, regime, np.ones(w, np.float32), np.ones(x, np.float32)), 2048)


def test_a_ragged_product_that_overflows_is_broken():
    x, w = np.full((4, 8), 100, np.float32), np.full((2, 8, 3), 100, np.float32)
    found = judged(lambda w, x: lax.ragged_dot(x, w, jnp.array([2, 2])), w, x, regime="fp16")
    assert (found["verdict"], found["first_op"], found["peak"]) == ("broken", "ragged_dot_general", 80_000)


def test_both_products_of_stock_attention_are_narrow():
    q = normal(0, 1, 4, 2, 8)
    table = pl.explain(jax.nn.dot_product_attention, q, q, q, regime="bf16")
    assert table.query("op == 'dot_general'").format.tolist() == ["bf16", "bf16"]


def test_every_product_that_jax_lists_is_covered():
    names = {
        p.name for module in (lax, core.primitives) for p in vars(module).values() if isinstance(p, core.Primitive)
    }
    products = {name for name in names if {"dot", "conv", "matmul", "attention"} & set(name.split("_"))}
    assert {"dot_general", "conv_general_dilated"} <= products
    assert {kind_of(name) for name in products} == {Kind.MATMUL}


def new_product():
    primitive = core.Primitive("future_product")
    primitive.def_abstract_eval(lambda a, b: a)
    mlir.register_lowering(primitive, mlir.lower_fun(jnp.matmul, multiple_results=False))
    return primitive.bind


@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (new_product(), "future_product"),
        (lambda a, b: jnp.linalg.cholesky(a @ b.T + 9 * jnp.eye(4)), "cholesky"),
        (lambda a, b: jnp.fft.irfft(jnp.fft.rfft(a) * jnp.fft.rfft(b)), "fft"),
        (lambda a, b: (lax.complex(a, b) * 0.999).real, "complex"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.heavy
@pytest.mark.usefixtures("quick_compilation_here")
def test_what_stays_in_fp32_is_unverified_until_a_rule_asks_for_that(fn, name):
    scoped, x = pl.scope("odd")(fn), normal(0, 4, 4)
    found = judged(scoped, x, x, regime="bf16")
    assert found["verdict"] == "unverified" and f"{name} in odd" in found["reason"]
    with pytest.warns(UserWarning, match=f"{name} in odd"):
        run(scoped, "bf16", x, x)
    assert (
        judged(scoped, x, x, regime={"base": "bf16", "rules": [{"scope": "odd", "format": "fp32"}]})["verdict"]
        == "safe"
    )


def test_a_new_primitive_may_be_a_product_and_so_is_unverified_where_only_products_are_narrow():
    assert judged(new_product(), normal(0, 4, 4), normal(1, 4, 4), regime="bf16_amp")["verdict"] == "unverified"


def test_a_fault_that_is_seen_stays_a_fault_beside_what_is_not_covered():
    assert judged(lambda x: jnp.fft.fft(x * x).real, jnp.array([300.0, 1]), regime="fp16")["verdict"] == "broken"


@pytest.mark.heavy
@pytest.mark.usefixtures("quick_compilation_here")
def test_a_gradient_that_stays_in_fp32_comes_with_a_warning():
    with pytest.warns(UserWarning, match="did not run in fp16.*fft"):
        pl.gradient_underflow(lambda w: jnp.fft.fft(w).real.sum(), normal(0, 4), regimes="fp16", loss_scales=1)
