"""Training one problem in one regime from one seed: the loop, its statistics, and how it ends."""

import functools
import math
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from precision_lab.analysis.budgets import PATIENCE
from precision_lab.analysis.underflow import fractions
from precision_lab.devices.compiler import Backend
from precision_lab.devices.memory import Need, program_bytes, require
from precision_lab.devices.stacks import Paths, is_stack, paths_of, stacked, unstacked
from precision_lab.errors import HostLost, InputError
from precision_lab.gradients.backward import Backward, Params, Share, StepGradients, arithmetic_of
from precision_lab.numerics.presets import get_regime
from precision_lab.numerics.regime import Regime
from precision_lab.runs.interrupts import postponed
from precision_lab.training import checkpoints
from precision_lab.training.batches import length, take
from precision_lab.training.delayed import empty_history, history_length
from precision_lab.training.endings import status_after, sure_steps
from precision_lab.training.hyperparameters import Hyperparameters
from precision_lab.training.named_optimizers import Lean, optimizer_for
from precision_lab.training.optimizer import Optimizer
from precision_lab.training.os_errors import os_errors_at
from precision_lab.training.state import TrainState, initial_state, restated, widths_of
from precision_lab.training.step import StepReport, take_step
from precision_lab.training.tasks import Problem
from precision_lab.transforms.sharding import jit_on, jit_step, with_quick_products
from precision_lab.transforms.taps import linear_role

LEAD_SECONDS = 2.0  # of work that may be dispatched at a time, and so about the longest that a signal waits

Row = dict[str, Any]


@dataclass
class Trial:
    """What a regime and seed have given so far. A checkpoint holds it beside the arrays."""

    position: int = 0  # examples drawn
    bookmark: Any = None  # of an iterator that has one
    steps: list[Row] = field(default_factory=list)
    underflow: list[Row] = field(default_factory=list)
    updates: list[Row] = field(default_factory=list)
    result: Row | None = None  # made from the last state, once the trial has ended


def state_on(
    backend: Backend, start: Any, regime: Regime, optimizer: Optimizer, seed: int, history: Any = None
) -> TrainState:
    """The initial state. On a mesh it is made in parts, since no one device need be able to hold it."""
    partitioner = backend.partitioner

    def make(params: Params, model_state: Any) -> TrainState:
        return partitioner.split_weights(initial_state(params, model_state, regime, optimizer, seed, history))

    return backend.jit(make)(*partitioner.put_weights(start)) if partitioner.mesh else make(*start)


class Trainer:
    """Holds the compiled programs, which seeds share."""

    def __init__(self, problem: Problem, settings: Hyperparameters, backend: Backend, stats_every: int | None) -> None:
        self._problem, self._settings, self._stats_every = problem, settings, stats_every
        self._backend, self._partitioner, self._team = backend, backend.partitioner, backend.team
        self.optimizer = optimizer_for(settings, problem.optimizer, problem.nesting, problem.hidden_matrices)
        step = functools.partial(take_step, problem.objective, self.optimizer)
        self._step = functools.cache(lambda regime: jit_step(backend, functools.partial(step, regime)))
        self._program = functools.cache(
            lambda regime, fn: jit_on(backend, with_quick_products(backend, functools.partial(self._call, regime, fn)))
        )
        self._joined, self._unstacked = jit_on(backend, jnp.array), backend.jit(unstacked)
        self._loss_at_start = functools.cache(self._loss_from)
        # Its taps report from one device, so on a mesh it is given a whole copy of the weights.
        self._backward = problem.staged_backward or Backward(
            lambda *args: problem.plain_objective(*args)[0], linear_role(problem.sites), backend.jit
        )

    def train(
        self,
        regime: Regime,
        seed: int,
        folder: Path,
        export_to: Path,
        checkpoint_every: int,
        tick: Callable[[int], None],
    ) -> Trial:
        """Takes a trial from its latest checkpoint in `folder` to its end. `tick` is told of steps as they are done."""
        state, trial, must_stop = self._first_state(regime, seed), Trial(), False
        with widths_of(regime):
            if restored := self._restore(regime, folder, state):
                state, trial = restored[0], Trial(**restored[1])
                self._problem.batches.seek(seed, trial.position, self._settings.batch_size, trial.bookmark)
            del restored
            status = status_after(trial.steps, regime, self._settings.steps)
            if not status:
                self._check_memory(regime, state, self._microbatches(seed, trial.position))
        loss_at_start = self._loss_at_start(seed)
        with widths_of(regime), postponed() as is_interrupted:
            tick(len(trial.steps))
            lead = 1  # until it is known how long a step takes
            while not status:
                count, started = min(lead, self._unattended(regime, trial, checkpoint_every)), time.perf_counter()
                state = self.advance(regime, seed, state, trial, count)
                lead = int(self._team.writers(str(max(1, int(LEAD_SECONDS * count / (time.perf_counter() - started))))))
                status = status_after(trial.steps, regime, self._settings.steps)
                tick(count)
                must_stop = self._team.anyone(is_interrupted())
                if status or must_stop or len(trial.steps) % checkpoint_every == 0:
                    trial.bookmark = self._problem.batches.bookmark()
                    save = functools.partial(checkpoints.save, folder, len(trial.steps), record=vars(trial))
                    self._write(save, state)
                if must_stop:
                    self._team.wait()  # for the writer, which a host that left would take down with it
                    break
            if status and not must_stop:  # after the checkpoint, so that a failure here costs no step
                trial.result = self._conclude(regime, seed, state, trial, status) | {"eval_loss_start": loss_at_start}
                if self._problem.export:
                    self._write(functools.partial(_export, self._problem.export, export_to), state.params)
        if must_stop:  # a signal to this host has been raised by now
            raise HostLost("Another host was interrupted, so this one stops too.")
        tick(self._settings.steps - len(trial.steps))
        return trial

    def advance(self, regime: Regime, seed: int, state: TrainState, trial: Trial, count: int) -> TrainState:
        """Dispatches `count` steps, and only then fetches their rows for `trial`. It uses `state` up.

        Statistics may be due at the first of them, and at no other.
        """
        first, reports, tallies = len(trial.steps) + 1, [], None
        for number in range(first, first + count):
            batches, shares = self._microbatches(seed, trial.position)
            if is_measured := self._is_measured(number):
                trial.underflow += _rows(self._underflow(regime, state, batches, shares), step=number)
            state, (report, counted) = self._step(regime)(state, batches, shares, np.bool_(is_measured))
            reports.append(report)
            tallies = counted if is_measured else tallies
            trial.position += self._settings.batch_size

        padded = reports + reports[-1:] * (PATIENCE - count)  # so that one program joins any number
        table, tallies = jax.device_get((self._joined(padded), tallies))
        trial.steps += [_step_row(number, report) for number, report in enumerate(table[:count].tolist(), first)]
        if tallies is not None and not trial.steps[first - 1]["skipped"]:
            trial.updates += _rows(_erased(map(self._backward.scope_of, paths_of(state.params)), tallies), step=first)
        return state

    def state_after(self, regime: Regime, seed: int, folder: Path, steps: int) -> TrainState:
        """That of a trial after so many steps, on the host. They are taken again from the last checkpoint before."""
        state = self._on_host(self._first_state(regime, seed))
        if restored := checkpoints.read_newest(folder, state, np.asarray, at_most=steps):
            state, trial = restored[0], Trial(**restored[1])
            self._problem.batches.seek(seed, trial.position, self._settings.batch_size, trial.bookmark)
        return self.continued(regime, seed, state, steps - int(state.step))[0]

    def continued(self, regime: Regime, seed: int, state: TrainState, count: int) -> tuple[TrainState, list[Row]]:
        """A state on the host, from any regime, after `count` more steps in this one. With it come their rows."""
        done, rows = int(state.step), []
        with widths_of(regime):
            state = restated(jax.tree.map(jnp.array, state), regime, self.optimizer, seed)
            state = self._partitioner.put_weights(stacked(state, self._stacks(regime)))
            for number in range(done + 1, done + count + 1):
                state, (report, _) = self._step(regime)(state, *self.batches_of(seed, number), np.False_)
                rows.append(_step_row(number, map(float, jax.device_get(report))))
            return self._on_host(state), rows

    def held_out_loss(self, state: TrainState) -> float:
        """In FP32, of a state on the host."""
        weights = self._partitioner.put_weights((state.params, state.model_state))
        return self.evaluate(get_regime("fp32"), *weights)["loss"]

    def batches_of(self, seed: int, number: int) -> tuple[Any, np.ndarray]:
        """Those of a step, counted from 1."""
        return self._microbatches(seed, (number - 1) * self._settings.batch_size)

    def evaluate(self, regime: Regime, params: Params, model_state: Any) -> dict[str, float]:
        """The loss and each metric, over all the held-out data."""
        arithmetic = arithmetic_of(regime)
        return self._problem.evaluate(lambda fn, *args: self._program(arithmetic, fn)(*args), params, model_state)

    def _call(self, regime: Regime, fn: Callable[..., Any], params: Params, shared: Any, *examples: Any) -> Any:
        return fn(regime, params, shared, *self._partitioner.split_rows(examples))

    def _stacks(self, regime: Regime) -> Sequence[Paths]:
        """Most optimizers would take a stack of matrices for one tensor."""
        return self._problem.stacks(regime) if isinstance(self.optimizer, Lean) else ()

    def _first_state(self, regime: Regime, seed: int) -> TrainState:
        start, history = self._start(regime, seed), None
        with widths_of(regime):
            if history_length(regime):
                history = empty_history(self._problem.objective, regime, *start, *take(self.batches_of(seed, 1)[0], 0))
            return state_on(self._backend, start, regime, self.optimizer, seed, history)

    def _on_host(self, state: TrainState) -> TrainState:
        return unstacked(jax.device_get(self._partitioner.fetch(state)))

    def _start(self, regime: Regime, seed: int) -> tuple[Params, Any]:
        params, model_state = self._problem.start(seed)
        return stacked(params, self._stacks(regime)), model_state

    def _loss_from(self, seed: int) -> float:
        fp32 = get_regime("fp32")
        return self.evaluate(fp32, *self._partitioner.put_weights(self._start(fp32, seed)))["loss"]

    def _is_measured(self, number: int) -> bool:
        return self._stats_every is not None and (number == 1 or number % self._stats_every == 0)

    def _unattended(self, regime: Regime, trial: Trial, checkpoint_every: int) -> int:
        """How many steps can be taken before the host is needed: for an ending, a checkpoint or statistics."""
        done = len(trial.steps)
        most = min(sure_steps(trial.steps, regime, self._settings.steps), checkpoint_every - done % checkpoint_every)
        return next((count for count in range(1, most) if self._is_measured(done + count + 1)), most)

    def _underflow(self, regime: Regime, state: TrainState, batches: Any, shares: np.ndarray) -> pd.DataFrame:
        """By programs of their own, so that measuring changes no bit of the training."""
        scale = float(state.scale.loss_scale)
        counts = StepGradients(self._backward, *self._on_one_device(state, batches, shares)).realised(regime, scale)
        table = fractions(counts, ["kind", "scope"])
        table.insert(0, "loss_scale", scale)
        return table

    def _scores(self, regime: Regime, state: TrainState) -> Row:
        scores = functools.cache(lambda regime: self.evaluate(regime, state.params, state.model_state))
        in_regime, exact = scores(arithmetic_of(regime)), scores(get_regime("fp32"))
        return {f"eval_{name}{end}": of[name] for name in in_regime for end, of in (("", in_regime), ("_fp32", exact))}

    def _check_memory(self, regime: Regime, state: TrainState, batches: Any) -> None:
        """The first step reuses this compilation."""
        held = program_bytes(self._step(regime).lower(state, *batches, np.False_).compile())
        way_out = "Raise microbatches, or lower batch_size or seq_len."
        require(self._backend.device, Need(held, f"one step of {regime.name}", way_out))

    def _restore(self, regime: Regime, folder: Path, like: TrainState) -> tuple[TrainState, Row] | None:
        team = self._team
        if not team.anyone(team.is_writer and folder.exists()):
            return None
        like = self._on_host(like)
        restored = checkpoints.restore(folder, like, np.asarray) if team.is_writer else None
        team.wait()
        restored = restored if team.is_writer else checkpoints.read_newest(folder, like, np.asarray)
        position = restored and restored[1]["position"]
        team.agree(position, "The hosts find different checkpoints. Share the run's folder.")
        return restored and (self._partitioner.put_weights(stacked(restored[0], self._stacks(regime))), restored[1])

    def _write(self, write: Callable[[Any], None], tree: Any) -> None:
        """Every host helps to gather `tree`, and one stores it."""
        whole = self._partitioner.fetch(tree)
        if self._team.is_writer:
            write(unstacked(jax.device_get(whole)))

    def _on_one_device(self, state: TrainState, batches: Any, shares: np.ndarray) -> tuple[Params, list[Share]]:
        params, model_state = self._partitioner.fetch((state.params, state.model_state))
        params = self._unstacked(params) if any(map(is_stack, params.values())) else params
        shared = () if self._problem.staged_backward else (model_state,)
        return params, [Share(float(share), (*shared, *take(batches, i))) for i, share in enumerate(shares)]

    def _microbatches(self, seed: int, position: int) -> tuple[Any, np.ndarray]:
        """A step's examples, stacked by microbatch, and the share of the loss that each has."""
        examples = self._problem.batches.draw(seed, position, self._settings.batch_size)
        parts = self._settings.microbatches
        if length(examples) % parts:
            raise InputError(
                f"microbatches={parts} does not divide a batch of {length(examples)} from the task's train."
            )
        batches = jax.tree.map(lambda x: x.reshape(parts, -1, *x.shape[1:]), examples)
        counts = np.array([self._problem.count(take(batches[1], i)) for i in range(parts)])
        return batches, (counts / counts.sum()).astype(np.float32)

    def _conclude(self, regime: Regime, seed: int, state: TrainState, trial: Trial, status: str) -> Row:
        overflow = None
        # A short run can end before a falling scale has reached its floor.
        if status != "finished" or not math.isfinite(trial.steps[-1]["loss"]):
            last = self._microbatches(seed, trial.position - self._settings.batch_size)
            scale = trial.steps[-1]["loss_scale"]
            overflow = self._backward.first_overflow(regime, *self._on_one_device(state, *last), scale)
        return {
            "status": status,
            "steps": len(trial.steps),
            **self._scores(regime, state),
            "skipped_steps": sum(row["skipped"] for row in trial.steps),
            "final_loss_scale": float(state.scale.loss_scale),
            "overflow_scope": overflow and overflow.scope,
            "overflow_phase": overflow and overflow.phase,
        }


def _export(write: Callable[[Path, Params], None], folder: Path, params: Params) -> None:
    try:
        with os_errors_at(folder):
            write(folder, params)
    except OSError:
        shutil.rmtree(folder, ignore_errors=True)  # a part of a model is of no use, and takes room
        raise


def _step_row(number: int, figures: Iterable[float]) -> Row:
    report = StepReport._make(figures)
    return {"step": number, **report._replace(skipped=bool(report.skipped))._asdict()}


def _erased(scopes: Iterable[str], tallies: np.ndarray) -> pd.DataFrame:
    """By scope, `erased_fraction`: of the weights with a nonzero update, the share that rounding left unchanged."""
    index = pd.Index(scopes, name="scope")
    counts = pd.DataFrame(tallies.astype(np.int64), index, ["updates", "erased"]).groupby("scope").sum()
    return counts[["updates"]].assign(erased_fraction=counts.erased / counts.updates).reset_index()


def _rows(table: pd.DataFrame, **labels: Any) -> list[Row]:
    return [{**labels, **{str(key): value for key, value in row.items()}} for row in table.to_dict("records")]
