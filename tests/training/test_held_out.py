"""A task's loss and metrics are those of the whole held-out set, whatever the batch size."""

import dataclasses

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from sklearn import metrics

import precision_lab as pl
from precision_lab.devices.compiler import get_backend
from precision_lab.training.loop import Trainer
from precision_lab.training.tasks import task_problem
from tests.training.settings import plain_settings

pytestmark = pytest.mark.usefixtures("quick_compilation")

RNG = np.random.default_rng(0)
X = RNG.standard_normal((1003, 4), np.float32)
Y = np.float32(X + RNG.standard_normal(X.shape) * np.linspace(0, 3, len(X))[:, None])


class Scale(nnx.Module):
    """It starts as the identity, and `finish` gives its outputs their form."""

    def __init__(self, finish):
        self.gain, self.finish = nnx.Param(jnp.ones(())), finish

    def __call__(self, x):
        return self.finish(self.gain * x)


def rmse(outputs, targets):
    return jnp.sqrt(jnp.mean((outputs - targets) ** 2))


def matthews(outputs, targets):
    """Its product of four counts is beyond 32 bits."""
    said, true = outputs > 0, targets > 0
    agreement = (said & true).sum() * (~said & ~true).sum() - (said & ~true).sum() * (~said & true).sum()
    return agreement / jnp.sqrt(said.sum() * (~said).sum() * true.sum() * (~true).sum())


def f1(outputs, targets):
    return 2 * ((outputs > 0) & (targets > 0)).sum() / ((outputs > 0).sum() + (targets > 0).sum())


def auc(outputs, targets):
    return metrics.roc_auc_score(targets.ravel() > 0, outputs.ravel())


def scores(batch_size, regime="fp32", finish=lambda x: x, x=X, **fields):
    task = pl.Task(model=lambda rngs: Scale(finish), loss=rmse, train=(x, Y[: len(x)]), held_out=(x, Y[: len(x)]))
    problem = task_problem(dataclasses.replace(task, **fields), "scale", batch_size)
    trainer = Trainer(problem, plain_settings(1, batch_size, 0.1), get_backend(), None)
    return trainer.evaluate(pl.get_regime(regime), *problem.start(0))


@pytest.mark.parametrize(("batch_size", "regime"), [(1, "fp32"), (16, "fp32"), (5000, "fp32"), (16, "bf16")])
@pytest.mark.heavy
def test_scores_that_are_no_means_agree_with_scikit_learns(batch_size, regime):
    x, y = (X if regime == "fp32" else X.astype(ml_dtypes.bfloat16)).astype(float).ravel(), Y.astype(float).ravel()
    ours = {"rmse": rmse, "f1": f1, "auc": auc, "matthews": matthews, "worst": lambda a, b: abs(a - b).max()}
    assert scores(batch_size, regime, metrics=ours) == pytest.approx(
        dict.fromkeys(["loss", "rmse"], metrics.root_mean_squared_error(y, x))
        | {"f1": metrics.f1_score(y > 0, x > 0), "auc": metrics.roc_auc_score(y > 0, x)}
        | {"matthews": metrics.matthews_corrcoef(y > 0, x > 0), "worst": metrics.max_error(y, x)},
        rel=1e-6,
    )


def test_a_masked_loss_weighs_each_token_alike_though_some_batches_have_none():
    def masked(outputs, targets):
        return jnp.where(targets > 2, (outputs - targets) ** 2, 0).sum() / (targets > 2).sum()

    assert scores(4, loss=masked)["loss"] == pytest.approx(np.mean((X - Y)[Y > 2].astype(float) ** 2), rel=1e-6)


@pytest.mark.parametrize(
    ("finish", "undo"),
    [
        (lambda x: {"values": x, "signs": x > 0}, lambda outputs: outputs["values"]),
        (lambda x: (x - x.mean(), x.mean()), lambda outputs: outputs[0] + outputs[1]),
        (lambda x: x.T, lambda outputs: outputs.T),  # a batch of four is square
        (lambda x: x.T.ravel(), lambda outputs: outputs.reshape(4, -1).T),
    ],
    ids=["mapping", "with a scalar", "time first", "flattened"],
)
def test_outputs_of_any_form_meet_their_own_targets(finish, undo):
    loss = scores(4, finish=finish, x=X[:40], loss=lambda outputs, targets: rmse(undo(outputs), targets))["loss"]
    assert loss == pytest.approx(metrics.root_mean_squared_error(Y[:40].ravel(), X[:40].ravel()), rel=1e-6)


def test_outputs_that_overflowed_score_nothing():
    own = scores(16, "fp16", x=1e5 * X, metrics={"auc": auc, "f1": f1})
    assert np.isnan([own["auc"], own["f1"]]).all()
