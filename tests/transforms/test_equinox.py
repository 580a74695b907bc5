import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import precision_lab as pl

KEY = jax.random.key(0)
X = jax.random.normal(KEY, (6, 4))


class Net(eqx.Module):
    norm: eqx.nn.LayerNorm
    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout

    def __init__(self, key):
        self.norm, self.mlp, self.dropout = eqx.nn.LayerNorm(4), eqx.nn.MLP(4, 3, 8, 1, key=key), eqx.nn.Dropout(0.25)

    def __call__(self, x, key=None):
        return self.dropout(self.mlp(self.norm(x)), key=key)


def loss(model, x):
    return (jax.vmap(model)(x, jax.random.split(KEY, len(x))) ** 2).mean()


@pytest.mark.heavy
@pytest.mark.usefixtures("quick_compilation_here")
def test_each_layer_has_a_scope_and_a_norm_its_role():
    params, static = eqx.partition(Net(KEY), eqx.is_array)
    before = dict(vars(eqx.nn.Linear))
    for fn, first in ((loss, Net(KEY)), (lambda params, x: loss(eqx.combine(params, static), x), params)):
        table = pl.explain(fn, first, X, regime="fp16")
        assert table.scope[table.op == "dot_general"].tolist() == ["mlp.layers.0", "mlp.layers.1"]
        assert set(table.format[(table.scope == "norm") & (table.op == "rsqrt")]) == {"fp32"}
    assert dict(vars(eqx.nn.Linear)) == before


@pytest.mark.heavy
def test_a_rule_reaches_one_layer():
    mlp = Net(KEY).mlp
    regime = {"base": "fp32", "rules": [{"scope": "layers.1", "format": "bf16"}]}
    last = jax.tree.map(lambda x: x.astype(jnp.bfloat16), mlp.layers[1])
    expected = last(jax.nn.relu(mlp.layers[0](X[0])).astype(jnp.bfloat16))
    np.testing.assert_array_equal(pl.autocast(mlp, regime)(X[0]), expected.astype(jnp.float32))


@pytest.mark.usefixtures("quick_compilation_here")
def test_gradients_are_given_by_layer():
    table = pl.gradient_underflow(loss, Net(KEY), X, regimes=[], loss_scales=1, formats="fp16", table="scopes")
    assert set(table.scope[table.kind == "activation"]) == {"mlp.layers.0", "mlp.layers.1"}


@pytest.mark.heavy
def test_a_step_with_dropout_and_a_loss_scale_is_that_of_filter_jit():
    optimizer = optax.sgd(0.1)

    def step(model, state, scale):
        gradients = scale.unscale(eqx.filter_grad(lambda m: scale.scale(pl.autocast(loss, "fp32")(m, X)))(model))
        updates, state = optimizer.update(gradients, state)
        return pl.select_tree(pl.all_finite((gradients, model)), eqx.apply_updates(model, updates), model)

    args = Net(KEY), optimizer.init(eqx.filter(Net(KEY), eqx.is_array)), pl.DynamicLossScale()
    ours, theirs = pl.jit(step)(*args), eqx.filter_jit(step)(*args)
    assert (ours.dropout.p, ours.dropout.inference, ours.mlp.activation) == (0.25, False, jax.nn.relu)
    assert jax.tree.structure(ours) == jax.tree.structure(theirs) and not eqx.tree_equal(ours, args[0], rtol=1e-6)
    weights = [jax.tree.leaves(eqx.filter(net, eqx.is_array)) for net in (ours, theirs)]
    for found, expected in zip(*weights, strict=True):
        # The norm's bias is a sum that nearly cancels, so an entry errs by the spacing of its larger terms.
        np.testing.assert_allclose(found, expected, rtol=0, atol=4 * np.spacing(np.abs(expected).max()))


def test_a_class_gives_its_role_to_a_layer_and_not_to_a_wrapper():
    class RMSNorm(eqx.Module):
        def __call__(self, x):
            return x * jax.lax.rsqrt((x * x).mean())

    class PreNorm(eqx.Module):
        first: RMSNorm
        then: eqx.Module

        def __init__(self, then):
            self.first, self.then = RMSNorm(), then

        def __call__(self, x):
            return self.then(self.first(x))

    table = pl.explain(PreNorm(PreNorm(eqx.nn.Linear(4, 4, key=KEY))), X[0], regime="bf16").query(
        "reason != 'constant'"
    )
    formats = table.groupby("scope").format.agg(set).to_dict()
    assert formats == {"first": {"fp32"}, "then.first": {"fp32"}, "then.then": {"bf16"}}
