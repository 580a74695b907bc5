"""`unverified` is rare: ordinary models and an optimizer's step get a real verdict."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import precision_lab as pl
from tests.functions import normal

pytestmark = pytest.mark.usefixtures("quick_compilation")

KEY, TOKENS, IMAGES = jax.random.key(0), normal(0, 2, 6, 8), normal(1, 2, 6, 6, 3)


def linen(x, build):
    class Model(nn.Module):
        __call__ = nn.compact(lambda self, x: build(x))

    return Model().apply, jax.jit(Model().init)(KEY, x), x


def linen_transformer(x):
    x = x + nn.MultiHeadAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(x[..., 0]))
    return x + nn.Dense(8)(nn.gelu(nn.Dense(16)(nn.RMSNorm()(x))))


def pool(x):
    return nn.avg_pool(nn.max_pool(nn.relu(x), (2, 2)), (2, 2))


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.norm = nnx.Embed(20, 8, rngs=rngs), nnx.LayerNorm(8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, dropout_rate=0.1, deterministic=False, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens)
        return self.embed.attend(x + self.attention(self.norm(x), mask=nnx.make_causal_mask(tokens)))


def optax_step():
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(1e-2, 10)))
    apply, params, x = linen(TOKENS, lambda x: nn.Dense(4)(x))

    def step(params, state, x):
        def loss(params):
            return optax.softmax_cross_entropy_with_integer_labels(apply(params, x), jnp.ones((2, 6), int)).mean()

        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    return step, params, optimizer.init(params), x


def sequence(x, *layers):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        *(layer[0](*layer[1:], rngs=rngs) if isinstance(layer, tuple) else layer for layer in layers)
    ), x


MODELS = {
    "Linen MLP": lambda: linen(TOKENS, lambda x: nn.Dense(4)(nn.relu(nn.Dense(8)(x)))),
    "Linen CNN": lambda: linen(IMAGES, lambda x: pool(nn.BatchNorm(True)(nn.Conv(4, (3, 3))(x)))),
    "Linen Transformer": lambda: linen(TOKENS, linen_transformer),
    "Linen LSTM": lambda: linen(TOKENS, lambda x: nn.RNN(nn.OptimizedLSTMCell(4))(x)),
    "NNX MLP": lambda: sequence(TOKENS, (nnx.Linear, 8, 8), nnx.gelu, (nnx.Dropout, 0.1), (nnx.Linear, 8, 4)),
    "NNX CNN": lambda: sequence(IMAGES, (nnx.Conv, 3, 4, (3, 3)), (nnx.BatchNorm, 4), pool),
    "NNX Transformer": lambda: (Transformer(nnx.Rngs(0)), jnp.arange(12).reshape(2, 6)),
    "NNX LSTM": lambda: (nnx.RNN(nnx.LSTMCell(8, 4, rngs=nnx.Rngs(0))), TOKENS),
    "Equinox MLP": lambda: (lambda model, x: jax.vmap(model)(x), eqx.nn.MLP(8, 4, 8, 2, key=KEY), TOKENS[0]),
}


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
@pytest.mark.slow
def test_a_stock_model_is_safe_in_both_formats(build):
    call = build()
    bf16, fp16 = (pl.audit(*call, regime=regime, kl_budget=0.02).attrs for regime in ("bf16", "fp16"))
    assert (bf16["verdict"], fp16["verdict"]) == ("safe", "safe")
    assert 3 < bf16["relative_error"] / fp16["relative_error"] < 24  # FP16 has three bits more


@pytest.mark.slow
def test_an_adam_step_loses_its_epsilon_in_fp16_alone():
    call = optax_step()
    bf16, fp16 = (pl.audit(*call, regime=regime, kl_budget=0.05).attrs for regime in ("bf16", "fp16"))
    assert (bf16["verdict"], fp16["verdict"]) == ("unverified", "broken")  # one step proves nothing of BF16 moments
