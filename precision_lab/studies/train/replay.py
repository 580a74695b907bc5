"""A trial that went wrong, taken again from the state before: whether precision is at fault, where, and the fix."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from precision_lab.analysis.budgets import KL_BUDGET, PATIENCE, Limits
from precision_lab.analysis.outputs import Distance
from precision_lab.devices.compiler import jit
from precision_lab.devices.memory import is_exhaustion
from precision_lab.errors import InputError
from precision_lab.numerics.loss_scale import all_finite
from precision_lab.numerics.presets import get_regime
from precision_lab.numerics.regime import Regime
from precision_lab.questions.audit import Audit, audit
from precision_lab.questions.step_fixes import mended
from precision_lab.subjects.steps.exact import ExactUpdates
from precision_lab.subjects.steps.subject import StepSubject
from precision_lab.training.batches import take
from precision_lab.training.case import Case
from precision_lab.training.endings import first_bad_step, is_bad
from precision_lab.training.loop import Row, Trainer, Trial
from precision_lab.training.state import TrainState, widths_of
from precision_lab.training.step import both_passes
from precision_lab.training.tasks import Problem
from precision_lab.transforms.autocast import survey_of

LAG = 0.1  # a trial that finished is replayed if it falls short by this share of what FP32 has learnt

_STEPS_BACK = (0, 1, 2, 4, 8, 16, 32)  # a bad update may take a while to show in the loss
_FEWEST_CHECKED, _MOST_CHECKED = 4 * PATIENCE, 100  # steps with a fix. A loss scale may skip the first 16
_MOST_FAULTS = 3  # that one fix takes in, as each may hide the next


@dataclass(frozen=True)
class CheckedFix:
    """A regime, and how training went on with it."""

    regime: Regime
    steps: Sequence[Row]
    losses: tuple[float, float]  # held out and in FP32, before those steps and after


@dataclass(frozen=True)
class Replay:
    regime: Regime
    seed: int
    step: int  # the first bad one, counted from 1
    has_failed: bool  # or else it finished, and lags
    fails_in_fp32: bool = False  # from the state that the regime had reached
    finishes_in_fp32: bool = False  # from the start
    audit: Audit | None = None
    fix: CheckedFix | None = None
    sought_a_fix: bool = False
    noise: Distance | None = None  # in the passes of one that lags, and has a sound update and loss scale
    obstacle: str = ""  # why it could not be audited

    @property
    def blames_precision(self) -> bool:
        """Where FP32 fails too, only a task's own casts can be to blame, and only for what is not finite."""
        if not self.audit:
            return False
        return math.isnan(self.audit.measurement.error) if self.fails_in_fp32 else self.audit.verdict.is_over_budget


class Replays:
    """Is shown each trial once it has ended, FP32's first. A regime's fix is sought until one is found."""

    def __init__(self, trainer: Trainer, problem: Problem, planned: int, tolerance: float) -> None:
        self._trainer, self._problem, self._planned, self._tolerance = trainer, problem, planned, tolerance
        self._fp32 = get_regime("fp32")
        self._in_fp32: dict[int, Row] = {}  # by seed, the results of those that did not fail
        self.made: list[Replay] = []

    def after(self, regime: Regime, seed: int, trial: Trial, checkpoints: Path) -> Replay | None:
        result = trial.result or {}
        losses = (trial.steps[-1]["loss"], result["eval_loss_fp32"])
        has_failed = result["status"] != "finished" or not all(map(math.isfinite, losses))
        if regime == self._fp32 and not has_failed:
            self._in_fp32[seed] = result
        earlier = [replay for replay in self.made if replay.regime == regime]
        if has_failed:
            replay, state = self._first_bad(regime, seed, trial, checkpoints)
        elif self._lags(seed, result) and not earlier:  # at the end, a schedule may have left no update to judge
            replay = Replay(regime, seed, self._planned // 2 + 1, has_failed=False)
            state = self._trainer.state_after(regime, seed, checkpoints, replay.step - 1)
        else:
            return None
        replay = dataclasses.replace(replay, finishes_in_fp32=seed in self._in_fp32)
        try:
            replay = self._audited(replay, state, trial.steps[0], seeks_a_fix=not any(each.fix for each in earlier))
        except Exception as error:  # the trials' results must not be lost with it
            if not (isinstance(error, InputError) or is_exhaustion(error)):
                raise
            replay = dataclasses.replace(replay, obstacle=str(error).partition("\n")[0])
        self.made.append(replay)
        return replay

    def _lags(self, seed: int, result: Row) -> bool:
        if not (fp32 := self._in_fp32.get(seed)):
            return False
        reached = fp32["eval_loss_fp32"]
        learnt = fp32["eval_loss_start"] - reached
        return learnt > 0 and result["eval_loss_fp32"] - reached > max(LAG * learnt, self._tolerance * abs(reached))

    def _first_bad(self, regime: Regime, seed: int, trial: Trial, checkpoints: Path) -> tuple[Replay, TrainState]:
        """That is the last step from before which FP32 still gets past the failure. With it comes that state."""
        trainer, first = self._trainer, trial.steps[0]
        shown = first_bad_step(trial.steps, first)
        steps_back = _STEPS_BACK if seed in self._in_fp32 else _STEPS_BACK[:2]
        numbers = list(dict.fromkeys(max(shown - back, 1) for back in steps_back))
        earliest = trainer.state_after(regime, seed, checkpoints, numbers[-1] - 1)

        def before(number: int) -> TrainState:
            return trainer.continued(regime, seed, earliest, number - numbers[-1])[0]

        for number in numbers if regime != self._fp32 else ():
            state = before(number)
            rows = trainer.continued(self._fp32, seed, state, shown - number + PATIENCE)[1][-PATIENCE:]
            if not is_bad(rows[0], first) and not all(is_bad(row, first) for row in rows[-2:]):
                return Replay(regime, seed, number, has_failed=True), state
        number = shown if all_finite(before(shown).params) else max(shown - 1, 1)
        return Replay(regime, seed, number, has_failed=True, fails_in_fp32=True), before(number)

    def _audited(self, replay: Replay, state: TrainState, first: Row, *, seeks_a_fix: bool) -> Replay:
        regime, case = replay.regime, self._case(replay.regime, replay.seed, state)
        if replay.fails_in_fp32 and not _has_own_casts(case):
            return replay
        if (subject := StepSubject(case, Limits(KL_BUDGET))).fault_in_fp32:
            return dataclasses.replace(replay, fails_in_fp32=True)
        is_one_fault = replay.has_failed or subject.update_error(regime) > KL_BUDGET
        if not (is_one_fault or subject.needs_dynamic_scale(regime)):  # a search through rounding would take long
            return dataclasses.replace(replay, noise=subject.passes_distance(regime))
        (found,) = audit(subject, [regime.model_copy(update={"applied": True})])  # so no mere cast is its witness
        replay = dataclasses.replace(replay, audit=found)
        if not (seeks_a_fix and replay.blames_precision) or replay.fails_in_fp32:
            return replay
        return dataclasses.replace(replay, fix=self._fix(subject, regime, replay.seed, first), sought_a_fix=True)

    def _fix(self, subject: StepSubject, base: Regime, seed: int, first: Row) -> CheckedFix | None:
        """One with which training goes on. Where that fails anew, the step at which it does is mended too."""
        start, regime = subject.case.state, base
        count = min(max(self._planned - int(start.step), _FEWEST_CHECKED), _MOST_CHECKED)
        for _ in range(_MOST_FAULTS):
            tried, (regime, parts) = regime, mended(subject, regime, base.wide_format)
            if regime == tried:
                break
            lines = dict.fromkeys([*tried.widened_lines, *subject.lines_widened(tried, parts)])
            regime = regime.model_copy(update={"name": f"{base.name}_fixed", "widened_lines": tuple(lines)})
            end, rows = self._trainer.continued(regime, seed, start, count)
            if all_finite(end.params) and not all(is_bad(row, first) for row in rows[-PATIENCE // 2 :]):
                return CheckedFix(regime, rows, (self._trainer.held_out_loss(start), self._trainer.held_out_loss(end)))
            bad = first_bad_step(rows, first) - (0 if all_finite(end.params) else 1)
            state = self._trainer.continued(regime, seed, start, max(bad - rows[0]["step"], 0))[0]
            if (subject := StepSubject(self._case(regime, seed, state), subject.limits)).fault_in_fp32:
                break
        return None

    def _case(self, regime: Regime, seed: int, state: TrainState) -> Case:
        """The next step's. Of several microbatches, it has the first that is not finite, or else the first."""
        batches, shares = self._trainer.batches_of(seed, int(state.step) + 1)
        state, worst = jax.device_put(state), 0
        if len(shares) > 1:
            passes = jit(functools.partial(both_passes, self._problem.objective, regime))
            with widths_of(regime):
                parts = (passes(state, *take((batches, shares), slice(i, i + 1))) for i in range(len(shares)))
                worst = int(np.argmin([all_finite(part.gradients) for part in parts]))
        problem, batch = self._problem, tuple(take(batches, worst))
        optimizer, share = self._trainer.optimizer, float(shares[worst])
        return Case(problem.plain_objective, optimizer, state, batch, problem.line, share, self._planned)


def _has_own_casts(case: Case) -> bool:
    """Those hold in every regime, so they are precision's fault even where `fp32` fails."""
    survey = survey_of(case.objective, case.state.params, case.state.model_state, *case.batch)
    return bool(survey.written) or ExactUpdates(case).has_own_casts
