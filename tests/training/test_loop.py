"""Steps that are dispatched ahead give what steps that are waited for give."""

import json

import jax
import pytest

import precision_lab as pl
from precision_lab.devices.compiler import get_backend
from precision_lab.training import loop
from precision_lab.training.tasks import task_problem
from tests.studies import toy_tasks
from tests.training.settings import plain_settings

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.mark.parametrize(
    ("task", "regime", "rate", "status", "stretches"),
    [
        ("linear", "fp32", 0.01, "finished", [1, 10, 10, 4, 10, 5]),  # a checkpoint is due at 25
        ("linear", "fp32", 2, "diverged", [1, 10, 1]),
        ("loud", {"base": "fp16", "loss_scale": {"initial": 4}}, 0.01, "collapsed", [1, 9, 1, 1]),
    ],
)
@pytest.mark.heavy
def test_a_trial_ends_alike_with_far_fewer_fetches(task, regime, rate, status, stretches, tmp_path, monkeypatch):
    settings = plain_settings(40, 12, rate, optimizer="sgd", beta1=0)
    trainer = loop.Trainer(task_problem(getattr(toy_tasks, task), task, 12), settings, get_backend(), None)
    device_get, fetches = jax.device_get, []
    monkeypatch.setattr(jax, "device_get", lambda tree: fetches.append(1) or device_get(tree))

    def trained(lead_seconds):
        """The last checkpoint's rows, result and checksum; the steps between looks at them; and the fetches."""
        monkeypatch.setattr(loop, "LEAD_SECONDS", lead_seconds)
        folder, ticks, before = tmp_path / str(lead_seconds), [], len(fetches)
        trial = trainer.train(pl.get_regime(regime), 0, folder, folder, 25, ticks.append)
        assert trial.result["status"] == status
        sealed = json.loads((folder / f"{len(trial.steps)}/progress/metadata").read_text())
        return json.dumps(sealed), ticks[1:-1], len(fetches) - before

    trained(1)  # which scores the initial weights, once for all
    (one_by_one, singles, many), (ahead, counts, few) = trained(0), trained(1e6)
    assert ahead == one_by_one
    assert (singles, counts) == ([1] * sum(stretches), stretches)
    assert many - few == len(singles) - len(counts)
