"""Stock attention over padded rows gets the verdict, and about the error, that running it by hand earns."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.functions import NARROW, distance, judged, normal

pytestmark = pytest.mark.usefixtures("quick_compilation")

X, LENGTHS = normal(0, 2, 12, 16), np.array([12, 7], np.int32)
KEEP = np.arange(12) < LENGTHS[:, None]
MASK = KEEP[:, None, :, None] & KEEP[:, None, None, :]  # a padded query has nothing to attend to


def linen(dtype, x):
    layer = nn.MultiHeadDotProductAttention(num_heads=2, dtype=dtype)
    with jax.ensure_compile_time_eval():
        variables = layer.init(jax.random.key(0), X)
    return layer.apply(variables, x, mask=MASK)


def heads(dtype, x):
    return [x.reshape(2, 12, 2, 8).astype(dtype)] * 3


def added(dtype, x):
    x = x.astype(dtype)
    return jax.nn.softmax(x @ x.mT / 4 + (1 - KEEP[:, None].astype(dtype)) * jnp.finfo(dtype).min) @ x


ATTENTIONS = {
    "linen": linen,
    "nnx": lambda dtype, x: nnx.dot_product_attention(*heads(dtype, x), mask=MASK, dtype=dtype),
    "jax.nn": lambda dtype, x: jax.nn.dot_product_attention(*heads(dtype, x), mask=MASK, is_causal=True),
    "jax.nn with lengths": lambda dtype, x: jax.nn.dot_product_attention(
        *heads(dtype, x), query_seq_lengths=LENGTHS, key_value_seq_lengths=LENGTHS
    ),
    "added": added,
}


@pytest.mark.parametrize("regime", NARROW)
@pytest.mark.parametrize("attend", ATTENTIONS.values(), ids=ATTENTIONS)
@pytest.mark.slow
def test_padded_attention_is_safe(attend, regime):
    by_hand = distance(attend(NARROW[regime], X), attend(jnp.float32, X))
    found = judged(lambda x: attend(jnp.float32, x), X, regime=regime)
    assert (found["verdict"], found["cause"]) == ("safe", None)
    assert by_hand / 2 < found["relative_error"] < by_hand * 2
    assert found["peak"] < 100


@pytest.mark.parametrize("regime", NARROW)
def test_two_masks_of_half_the_limit_add_up_to_a_finite_one(regime):
    def attend(x):
        half = jnp.where(MASK[:, 0], 0, jnp.finfo(x.dtype).min / 2).astype(x.dtype)
        return jax.nn.softmax(x @ x.mT / 16 + half + half)

    assert np.isfinite(attend(X.astype(NARROW[regime]))).all()
    assert judged(attend, X, regime=regime)["verdict"] == "safe"


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.heavy
def test_a_fill_that_really_overflows_is_still_broken():
    def attend(x):
        return jax.nn.softmax(jnp.where(MASK[:, 0], x @ x.mT, -1e9))

    assert np.isnan(attend(jnp.float16(X))).any()
    assert judged(attend, X, regime="fp16")["verdict"] == "broken"


@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_data_that_grows_to_the_limit_of_fp32_is_an_overflow():
    assert judged(lambda x: x * -1e30 + 1, jnp.array([3e8]), regime="fp16")["verdict"] == "broken"


@pytest.mark.parametrize("dtype", NARROW.values(), ids=NARROW)
@pytest.mark.heavy
def test_stock_attention_runs_as_written(dtype):
    attend = ATTENTIONS["jax.nn"]
    found = judged(lambda x: attend(dtype, x), X, regime="as_written")
    assert found["verdict"] == "safe"
    assert found["relative_error"] == pytest.approx(distance(attend(dtype, X), attend(jnp.float32, X)), rel=0.2)


@pytest.mark.parametrize("fill", [-1e4, -1e9, 1e9, np.finfo(np.float32).max])
@pytest.mark.heavy
def test_a_fill_among_the_outputs_hides_no_error(fill):
    x = X.ravel()
    by_hand = distance(((x.astype(NARROW["bf16"]) + 1000).astype(NARROW["bf16"]) - 1000)[x > -1], x[x > -1])
    found = judged(lambda x, keep: jnp.where(keep, (x + 1000) - 1000, fill), x, x > -1, regime="bf16")
    assert (found["verdict"], found["relative_error"]) == ("broken", pytest.approx(by_hand, rel=0.02))


def test_the_largest_value_is_a_fill_too():
    assert (
        judged(lambda x: jnp.where(KEEP[..., None], x, jnp.finfo(x.dtype).max), X, regime="fp16")["verdict"] != "broken"
    )


def test_the_one_in_an_added_mask_is_no_constant_in_doubt():
    assert judged(lambda x: added(jnp.bfloat16, x), X / 2, regime="as_written")["verdict"] == "safe"
