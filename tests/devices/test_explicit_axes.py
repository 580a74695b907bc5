"""On a mesh with explicit axes, the default of `jax.make_mesh`, each question has the answer of one device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import precision_lab as pl

pytestmark = [pytest.mark.many_devices, pytest.mark.usefixtures("quick_compilation")]

TABLE, LAYERS = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in [(4, 4), (2, 4, 4)])
IDS = np.int32([[0, 1, 3], [2, 2, 0]])


def net(params, ids):
    rows = P("d", None, None) if jax.sharding.get_abstract_mesh().explicit_axes else None
    h = params["table"].at[ids].get(out_sharding=rows)
    h = h + jnp.einsum("bt,k->btk", h.sum(-1), jnp.ones(4, h.dtype))
    return jax.lax.scan(lambda h, w: (jnp.einsum("btk,kj->btj", h, w, out_sharding=rows), None), h, params["layers"])[0]


def alone_and_split(ask, dtype="float32"):
    args = {"table": jnp.asarray(TABLE, dtype), "layers": jnp.asarray(LAYERS, dtype)}, IDS
    alone = ask(*args)
    with jax.set_mesh(jax.make_mesh((2,), ("d",))):
        return alone, ask(*jax.device_put(args, ({"table": P("d"), "layers": P(None, None, "d")}, P("d"))))


@pytest.mark.parametrize(
    ("regime", "dtype"), [("bf16", "float32"), ("fp16_pure", "float32"), ("as_written", "bfloat16")]
)
def test_compare(regime, dtype):
    alone, split = alone_and_split(lambda *args: pl.compare(net, *args, regimes=regime, logits=False).iloc[-1], dtype)
    assert split.relative_error == pytest.approx(alone.relative_error, rel=0.01) and alone.relative_error > 0


def test_gradient_underflow():
    def ask(*args):
        return pl.gradient_underflow(
            lambda *args: net(*args).mean(), *args, formats="fp16", regimes="fp16", loss_scales=1
        )

    alone, split = alone_and_split(ask)
    exact = ["nonzero", "min_loss_scale", "max_loss_scale"]
    assert split[exact].equals(alone[exact])
    assert (split.relative_error < 2**-8).all()  # each pass of the loop is paired with its own
