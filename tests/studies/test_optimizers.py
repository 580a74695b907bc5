"""A `Task` with an optimizer, or with batches, of its own: against a plain Optax loop, and across an interruption."""

import dataclasses
import functools
import itertools
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from numpy.testing import assert_allclose

import precision_lab as pl
from precision_lab.training import checkpoints
from precision_lab.training.batches import Iterated, start_of
from precision_lab.training.hyperparameters import Hyperparameters
from precision_lab.training.layers import hidden_in_function
from precision_lab.training.named_optimizers import optimizer_for
from precision_lab.training.optimizer import Signal
from precision_lab.training.state import initial_state
from precision_lab.training.tasks import task_problem
from tests.training.planted import X, Y, squared_error

pytestmark = pytest.mark.usefixtures("quick_compilation")

BATCHES = [(X[i : i + 16], Y[i : i + 16]) for i in range(0, 80, 16)]
KEYS = {"regimes": "fp32", "seeds": 0, "steps": 8, "checkpoint_every": 3, "stats_every": None}
SCHEDULE = optax.cosine_decay_schedule(0.05, 8)
OPTIMIZERS = {
    "muon": optax.contrib.muon(SCHEDULE),
    "adafactor": optax.adafactor(SCHEDULE, min_dim_size_to_factor=4),
    # Its labels are a tree like the model's own.
    "multi": optax.MultiSteps(
        optax.multi_transform({"a": optax.adam(0.01), "s": optax.sgd(SCHEDULE)}, {"layers_0": "a", "layers_2": "s"}), 2
    ),
}
MODEL = linen.Sequential([linen.Dense(12), linen.tanh, linen.Dense(1)])
base = pl.Task(model=MODEL, loss=squared_error, train=BATCHES, held_out=(X[80:], Y[80:]))
muon, adafactor, multi = (dataclasses.replace(base, optimizer=optimizer) for optimizer in OPTIMIZERS.values())


def last_checksum(folder):
    return json.loads((folder / "checkpoints/fp32-seed0/8/progress/metadata").read_text())["sha256"]


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.heavy
def test_it_ends_where_a_plain_loop_does_and_resumes_to_the_same_bits(name, cli, tmp_path, monkeypatch):
    keys, optimizer, save, saved = KEYS | {"task": f"{__name__}:{name}"}, OPTIMIZERS[name], checkpoints.save, {}

    def keeping(folder, step, state, record):
        saved[step] = state.params
        save(folder, step, state, record)

    monkeypatch.setattr(checkpoints, "save", keeping)
    run = pl.run("train", out=tmp_path / "whole", **keys)

    @jax.jit
    def step(params, state, x, y):
        gradients = jax.grad(lambda params: squared_error(MODEL.apply({"params": params}, x), y))(params)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    problem = task_problem(base, "base", 16)
    params = problem.nesting.nested(problem.start(0)[0])
    state = optimizer.init(params)
    for batch in itertools.islice(itertools.cycle(BATCHES), 8):
        params, state = step(params, state, *batch)
    jax.tree.map(functools.partial(assert_allclose, atol=2e-6), problem.nesting.nested(saved[8]), params)

    def dying(folder, step, state, record):
        if step == 6:
            raise KeyboardInterrupt
        save(folder, step, state, record)

    monkeypatch.setattr(checkpoints, "save", dying)
    with pytest.raises(KeyboardInterrupt):
        pl.run("train", out=tmp_path / "cut", **keys)
    monkeypatch.setattr(checkpoints, "save", save)
    (folder,) = (tmp_path / "cut").iterdir()
    assert cli("resume", folder)[0] == 0
    assert last_checksum(folder) == last_checksum(run.path)


def test_only_what_grows_with_the_model_is_stored_narrow():
    transformation = optax.inject_hyperparams(optax.adam)(1e-3)
    optimizer = optimizer_for(Hyperparameters(), optax.chain(transformation, optax.contrib.scale_by_muon()))
    params = {"w": np.ones((2, 2), np.float32)}
    injected, muon = initial_state(params, {}, pl.get_regime("bf16_naive"), optimizer).optimizer
    kept = (injected.hyperparams["b2"], injected.count, muon.ns_coeffs, injected.inner_state[0].nu["w"], muon.mu["w"])
    assert [x.dtype.name for x in kept] == ["float32", "int32", "float32", "bfloat16", "bfloat16"]


def factory(schedule):
    return optax.sgd(schedule)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("lion", optax.chain(optax.clip_by_global_norm(1), optax.lion(0.1, b2=0.999, weight_decay=0.01))),
        ("adafactor", optax.chain(optax.clip_by_global_norm(1), optax.adafactor(0.1, weight_decay_rate=0.001))),
        (f"{__name__}:factory", optax.sgd(0.1)),
    ],
)
@pytest.mark.heavy
def test_the_key_names_an_optimizer(name, expected):
    optimizer = optimizer_for(Hyperparameters(optimizer=name, learning_rate=0.1, schedule="constant", warmup=0))
    params, gradients = {"w": X[:8]}, {"w": X[8:16]}

    @jax.jit
    def both(params, gradients):
        signal = Signal(gradients, None, True, optimizer.rate_at(0), 0.0, 1.0, None)
        updates = optimizer.advance(optimizer.init(params), params, signal)[1](signal.rate)
        return updates["w"], expected.update(gradients, expected.init(params), params)[0]["w"]

    assert_allclose(*both(params, gradients), atol=1e-6)


@pytest.mark.heavy
def test_muon_takes_the_hidden_matrices_by_their_inputs_and_leaves_the_rest_to_adamw():
    settings = Hyperparameters(optimizer="Muon", learning_rate=0.1, schedule="constant", warmup=0, clip_norm=None)
    optimizer = optimizer_for(settings, hidden_matrices=lambda: {"up": -1})
    params = {"up": X[:32], "table": X[32:64], "bias": X[0]}
    gradients = {"up": X[64:], "table": X[:32], "bias": X[1]}

    @jax.jit
    def both(params, gradients):
        def by(optimizer, name):  # Optax takes a matrix as [inputs, outputs]
            return optimizer.update(gradients[name].T, optimizer.init(params[name].T), params[name].T)[0].T

        signal = Signal(gradients, None, True, optimizer.rate_at(0), 0.0, 1.0, None)
        return optimizer.advance(optimizer.init(params), params, signal)[1](signal.rate), {
            "up": by(optax.contrib.muon(0.1, weight_decay=0.01), "up"),
            "table": by(optax.adamw(0.1, weight_decay=0.01), "table"),
            "bias": by(optax.adam(0.1), "bias"),
        }

    jax.tree.map(functools.partial(assert_allclose, atol=2e-6), *both(params, gradients))


def test_a_tasks_hidden_matrices_are_found_from_what_it_computes():
    def predict(params):
        h = jnp.tanh(params["a"][np.arange(4)] @ params["b"] + params["c"])
        h = h + (h @ params["d"].T) @ params["e"]
        return h @ params["f"], h @ params["a"].T

    params = dict.fromkeys("abdef", X[:8]) | {"c": X[0]}
    assert hidden_in_function(predict, params) == {"b": -2, "d": -1, "e": -2}
    assert task_problem(base, "base", 16).hidden_matrices() == {"layers_0.kernel": -2}


def refilled(seed=0, size=16):
    x, y = np.empty((size, 8), np.float32), np.empty((size, 1), np.float32)
    for batch in BATCHES:
        x[:], y[:] = batch
        yield x, y


def grain_examples():
    grain = pytest.importorskip("grain")
    return grain.MapDataset.source(list(zip(X[:80], Y[:80], strict=True)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: BATCHES,
        lambda: (batch for batch in BATCHES),
        lambda: lambda seed: iter(BATCHES),
        refilled,
        lambda: refilled,
        lambda: functools.partial(lambda seed, batches: iter(batches), batches=BATCHES),
        grain_examples,
        lambda: grain_examples().to_iter_dataset().batch(16),
        lambda: iter(grain_examples().batch(16)),
    ],
    ids=[
        "list",
        "generator",
        "function",
        "generator that reuses its arrays",
        "generator function with options",
        "partial",
        "grain examples",
        "grain batches",
        "grain iterator",
    ],
)
def test_batches_come_again_for_each_trial_and_from_where_a_checkpoint_left_them(make):
    task = dataclasses.replace(base, train=make())

    def drawn(batches, steps):
        return [batches.draw(0, 16 * step, 16)[0].tolist() for step in steps]

    expected = [x.tolist() for x, _ in BATCHES * 2]
    batches = task_problem(task, "task", 16).batches
    assert drawn(batches, range(10)) == expected
    assert drawn(batches, range(7)) == expected[:7]
    bookmark, resumed = json.loads(json.dumps(batches.bookmark())), task_problem(task, "task", 16).batches
    resumed.seek(0, 7 * 16, 16, bookmark)
    assert drawn(resumed, range(7, 10)) == expected[7:]


def test_two_batches_are_told_from_a_pair_of_pairs():
    assert next(start_of(BATCHES[:2], (X, Y))(0)) is BATCHES[0]
    assert start_of(((X, X), (Y, Y)), ((X, X), (Y, Y))) is None


def test_a_grain_dataset_is_resumed_without_reading_what_came_before():
    read = []
    dataset = grain_examples().batch(16).map(lambda batch: read.append(1) or batch)
    start = start_of(dataset.to_iter_dataset(sys.modules["grain"].ReadOptions(0, 0)), (X, Y))
    first, resumed = Iterated(start, (X, Y)), Iterated(start, (X, Y))
    first.draw(0, 3 * 16, 16)
    resumed.seek(0, 4 * 16, 16, first.bookmark())
    assert (resumed.draw(0, 4 * 16, 16)[0].tolist(), len(read)) == (BATCHES[4][0].tolist(), 5)


class Unseeded:
    def __iter__(self):
        yield np.random.default_rng().random((16, 8)), Y[:16]


@pytest.mark.parametrize(
    ("changes", "keys", "message"),
    [
        ({"train": Unseeded()}, {}, "other batches each time"),
        ({"train": iter([{"x": X}])}, {}, "Map each to a pair"),
        ({"optimizer": optax.sgd(0.1)}, {"optimizer": "muon"}, "brings its own"),
        ({"optimizer": "adam"}, {}, "must be an Optax transformation"),
        ({}, {"optimizer": "moun"}, "Did you mean 'muon'"),
    ],
)
def test_what_would_mislead_is_refused(changes, keys, message, tmp_path):
    with pytest.raises(pl.InputError, match=message):
        pl.run("train", task=dataclasses.replace(base, **changes), out=tmp_path, **KEYS | keys)
