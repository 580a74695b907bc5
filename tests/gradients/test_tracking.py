import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pandas as pd
import pytest
from flax import nnx, serialization

import precision_lab as pl

RNG = np.random.default_rng(0)
PARAMS = {
    "up": {"w": RNG.standard_normal((8, 32), np.float32), "b": np.zeros(32, np.float32)},
    "down": RNG.standard_normal((32, 4), np.float32),
}
X = RNG.standard_normal((16, 8), np.float32) * np.float32(10.0 ** RNG.uniform(-7, 0, 8))
FRACTIONS = ["nonzero", "to_zero_fraction", "subnormal_fraction", "overflow_fraction"]


def loss(params, x):
    return 1e-2 * jnp.mean((jax.nn.relu(x @ params["up"]["w"] + params["up"]["b"]) @ params["down"]) ** 2)


def counted(gradients, tracker=None, **extra):
    tracker = tracker or pl.track_underflow()
    state = tracker.init(gradients[0])
    for each in gradients:
        _, state = jax.jit(tracker.update)(each, state, **extra)
    return state


def train(optimizer, regime, steps=12):
    @pl.jit
    def step(params, state, scale):
        gradients = scale.unscale(jax.grad(lambda p: scale.scale(pl.autocast(loss, regime)(p, X)))(params))
        updates, after = optimizer.update(gradients, state, params, loss_scale=scale)
        finite = pl.all_finite(gradients)
        kept = pl.select_tree(finite, (optax.apply_updates(params, updates), after), (params, state))
        return *kept, scale.adjust(finite)

    carry = PARAMS, optimizer.init(PARAMS), pl.DynamicLossScale(2.0**20)
    for _ in range(steps):
        carry = step(*carry)
    return carry


@pytest.mark.heavy
def test_it_agrees_with_gradient_underflow_on_the_same_batch():
    keys = {"formats": ["fp16", "e5m2"], "loss_scales": [1, 1000, 2**34]}
    table = pl.underflow_table(counted([jax.grad(loss)(PARAMS, X)], pl.track_underflow(**keys)))
    expected = pl.gradient_underflow(loss, PARAMS, X, regimes=[], table="scopes", **keys).query("kind == 'weight'")
    index = ["format", "loss_scale", "scope"]
    assert (table[FRACTIONS] > 0).any().all()
    pd.testing.assert_frame_equal(*(t.set_index(index)[FRACTIONS].sort_index() for t in (table, expected)))


def test_steps_add_up_as_numpy_casts_them_and_an_overflow_is_left_out():
    steps = [
        np.float32(RNG.standard_normal(999) * 10.0 ** RNG.uniform(-12, 3, 999)) * (np.arange(999) > 8) for _ in "ab"
    ]
    state = counted([{"w": x} for x in (steps[0], steps[0] * np.float32("nan"), steps[1])], loss_scale=512.0)
    for over, values in (("all", np.concatenate(steps)), ("last", steps[1])):
        table = pl.underflow_table(state, over=over)
        assert table.attrs == {"steps": 2, "nonfinite_steps": 1}
        assert table.loss_scale[table.in_force].tolist() == [512]
        for row in table.itertuples():
            with np.errstate(over="ignore"):
                cast = abs(np.float16(np.float64(values[values != 0]) * row.loss_scale))
            fates = cast == 0, (cast > 0) & (cast < 2.0**-14), np.isinf(cast)
            assert (row.to_zero_fraction, row.subnormal_fraction, row.overflow_fraction) == tuple(map(np.mean, fates))
            assert row.zero_fraction == pytest.approx(9 / 999)


def test_counts_pass_32_bits():
    state = counted([{"w": np.ones(4, np.float32)}])
    state = state._replace(counts={"w": state.counts["w"].at[1].set(np.uint32(2**32 - 1))})
    _, state = pl.track_underflow().update({"w": jnp.ones(4)}, state)
    assert pl.underflow_table(state).nonzero[0] == 2**32 + 3


@pytest.mark.parametrize("regime", ["fp32", "fp16"])
@pytest.mark.heavy
def test_training_is_bit_identical(regime):
    adamw = optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-2))
    plain, tracked = (train(each, regime) for each in (adamw, optax.chain(pl.track_underflow(), adamw)))
    assert not np.array_equal(plain[0]["down"], PARAMS["down"])
    jax.tree.map(np.testing.assert_array_equal, plain, (tracked[0], tracked[1][1], tracked[2]))


@pytest.mark.heavy
def test_what_fp16_has_already_lost_is_not_passed_off_as_no_loss():
    state = counted([jax.grad(pl.autocast(loss, "fp16"))(PARAMS, X)])
    with pytest.warns(UserWarning, match="computed in FP16"):
        table = pl.underflow_table(state).query("scope == 'up' and loss_scale == 1").iloc[0]
    assert table.through_fp16 and table.to_zero_fraction == 0 and table.zero_fraction > 0.1
    assert not pl.underflow_table(counted([jax.grad(pl.autocast(loss, "bf16"))(PARAMS, X)])).through_fp16.any()


def test_it_needs_no_host():
    tracker = pl.track_underflow()
    assert "callback" not in jax.jit(tracker.update).lower(PARAMS, tracker.init(PARAMS)).as_text()


@pytest.mark.parametrize("library", ["orbax", "flax"])
def test_the_counts_and_a_new_loss_scale_survive_a_checkpoint(library, tmp_path):
    scale = pl.DynamicLossScale(np.float32(8), np.int32(3))
    saved = {"optimizer": counted([jax.grad(loss)(PARAMS, X)]), "scale": scale}
    blank = {"optimizer": pl.track_underflow().init(PARAMS), "scale": pl.DynamicLossScale()}
    if library == "flax":
        restored = serialization.from_bytes(blank, serialization.to_bytes(saved))
    else:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "step", saved)
            checkpointer.wait_until_finished()
            restored = checkpointer.restore(tmp_path / "step", blank)
    assert restored["scale"] == scale
    pd.testing.assert_frame_equal(pl.underflow_table(restored), pl.underflow_table(saved))


def test_an_nnx_optimizer_gives_its_models_scopes():
    model = nnx.Sequential(nnx.Linear(8, 2, rngs=nnx.Rngs(0)))
    optimizer = nnx.Optimizer(model, optax.chain(pl.track_underflow(), optax.sgd(0.1)), wrt=nnx.Param)
    optimizer.update(model, nnx.grad(lambda model: model(X).sum())(model))
    assert pl.underflow_table(optimizer)[["scope", "elements"]].iloc[0].tolist() == ["layers.0", 18]


def test_a_state_without_counts_is_refused():
    with pytest.raises(pl.InputError, match="track_underflow"):
        pl.underflow_table(optax.adam(1).init(PARAMS))


@pytest.mark.many_devices
def test_sharded_gradients_are_counted_where_they_lie():
    gradients = jax.grad(loss)(PARAMS, X)
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:4], ("model",)), jax.P("model"))
    sharded, tracker = jax.device_put(gradients, sharding), pl.track_underflow()
    pd.testing.assert_frame_equal(pl.underflow_table(counted([sharded])), pl.underflow_table(counted([gradients])))
    program = jax.jit(tracker.update).lower(sharded, tracker.init(sharded)).compile().as_text()
    assert not [
        line for line in program.splitlines() if " all-gather(" in line and "f32[" in line.split("all-gather(")[0]
    ]
