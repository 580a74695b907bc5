"""Fences after 16-bit products. Only some devices need them, and they are tried on any."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import precision_lab as pl
from precision_lab.devices import compiler
from precision_lab.devices.contraction import FENCED, ISOLATED, jit_with

X, Y, Z = np.random.default_rng(0).uniform(0.5, 2, (3, 4096)).astype(np.float16)
TINY = (X * 2.0**-14).astype(np.float16)


def fenced(fn, **jit_options):
    return jit_with({**compiler.get_backend().options, FENCED: "float16"}, fn, **jit_options)


def wide(x):
    return x.astype(jnp.float32)


def plain(x, y, z):
    return x * y - z


FORMS = {
    "plain": plain,
    "a product that is cast down": lambda x, y, z: (wide(x) * wide(y)).astype(x.dtype) - z,
    "a sum that is cast down": lambda x, y, z: (wide(x * y) - wide(z)).astype(x.dtype),
    "a loop": lambda x, y, z: jax.lax.scan(lambda x, y: (plain(x, y, z), None), x, y[None])[0],
    "a branch": lambda x, y, z: jax.lax.cond(x[0] > 0, plain, lambda x, y, z: z, x, y, z),
    "a call in a remat": jax.checkpoint(jax.jit(plain)),
    "a gradient": lambda x, y, z: jax.vjp(lambda w: (w * y, -w), z)[1]((x, z))[0],
}


@pytest.mark.parametrize("form", FORMS)
def test_a_product_is_rounded_before_the_sum(form):
    np.testing.assert_array_equal(fenced(FORMS[form])(X, Y, Z), X * Y - Z)
    assert "stablehlo.minimum" in fenced(FORMS[form]).lower(X, Y, Z).as_text()


def test_so_are_a_square_and_a_halved_subnormal():
    found = fenced(lambda x, tiny, z: (x**2 - z, jnp.square(x) - z, tiny / 4 + tiny))(X, TINY, Z)
    np.testing.assert_array_equal(found, [X * X - Z, X * X - Z, TINY / np.float16(4) + TINY])


def test_a_fence_changes_no_number():
    every = np.arange(2**16).astype(np.uint16).view(np.float16)
    found = np.asarray(fenced(jnp.multiply)(every, np.ones_like(every)))
    np.testing.assert_array_equal(found, every)
    assert (np.signbit(found) == np.signbit(every))[~np.isnan(every)].all()


def test_a_program_with_no_fp16_is_left_as_it_is():
    assert "minimum" not in fenced(plain).lower(*map(wide, (X, Y, Z))).as_text()


def test_a_shard_map_still_runs():
    mesh = jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:1])
    product = jax.shard_map(jnp.multiply, mesh=mesh, in_specs=P("rows"), out_specs=P("rows"))
    np.testing.assert_array_equal(fenced(lambda x, y, z: product(x * z, y))(X, Y, Z), X * Z * Y)


def test_static_arguments_and_a_model_that_changes_pass_through(monkeypatch):
    options = {**compiler.get_backend().options, FENCED: "float16"}
    monkeypatch.setattr(compiler, "strict_options", lambda device: options)

    def step(model, times, *, x, name):
        return model, {name: model(x * len(range(times)))}

    model = nnx.BatchNorm(1, momentum=0.0, rngs=nnx.Rngs(0))
    model, found = pl.jit(step, static_argnums=1, static_argnames="name")(model, 3, x=np.ones((2, 1)), name="y")
    assert model.mean.get_value() == 3 and list(found) == ["y"]


def test_each_narrow_matmul_of_a_gradient_gets_a_barrier():
    def barriers(dtype):
        gradient = jax.grad(lambda a, b: jnp.tanh(a @ b).sum(), (0, 1))
        lowered = jit_with({ISOLATED: "float16"}, gradient).lower(*np.ones((2, 8, 8), dtype))
        return lowered.as_text().count("optimization_barrier")

    assert (barriers(np.float16), barriers(np.float32)) == (3, 0)
