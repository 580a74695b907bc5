"""A function that updates its arguments by itself, as a train step does that `train_step` did not make.

Where the program shows that an output is an update, that is judged by its change too. Where it may as well be a
residual block, it earns no pass once much of the change is lost.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from precision_lab.analysis.budgets import BROKEN_KL, Limits
from precision_lab.analysis.changes import ChangeDistance, ChangeReading, erased_share, narrow_dtype
from precision_lab.analysis.outputs import Outputs, Reading, vanishing
from precision_lab.analysis.ranges import UPDATE
from precision_lab.errors import Reason
from precision_lab.numerics.dtypes import at_least_float32, is_narrow_float
from precision_lab.numerics.regime import Regime
from precision_lab.subjects.calls import Call, by_path
from precision_lab.subjects.causes.cause import ERASED, Cause, Diagnosis
from precision_lab.subjects.function import FunctionSubject
from precision_lab.subjects.reasons import JudgedByNewWeights
from precision_lab.subjects.references import Reference, RegimeRun
from precision_lab.subjects.subject import Measurement
from precision_lab.subjects.witnesses import InJax
from precision_lab.transforms.autocast import as_stored
from precision_lab.transforms.modules import scope_of
from precision_lab.transforms.updates import Proof, Update, possible_updates
from precision_lab.transforms.walker import Interceptor, split_arrays

_MUCH = math.sqrt(BROKEN_KL)  # the share of an update whose loss is `broken`
_SAMPLE = 256  # entries, by which an output is told from the other arguments of its shape

_MAKE_A_STEP = "Make the step with pl.train_step(loss, optimizer)"

Candidates = Mapping[str, Sequence[Update]]


@dataclass(frozen=True)
class MayBeAnUpdate(Reason):
    output: str
    share: float

    def __str__(self) -> str:
        what = f"Output {self.output!r}" if self.output else "The output"
        return (
            f"{what} is an argument plus a small change, and rounding erases {self.share:.0%} of that change. "
            "That stalls training, though it may do a residual block no harm. If this is a train step, give "
            "pl.train_step(loss, optimizer). If it is a block, pass its weights first and its input after them."
        )


@dataclass(frozen=True)
class NoWeightMoves(Reason):
    def __str__(self) -> str:
        return (
            "In FP32 this call changes no weight, as in a warmup or while gradients accumulate, so no update was "
            f"judged. {_MAKE_A_STEP}, which is run until it makes one."
        )


@dataclass(frozen=True)
class NarrowState(Reason):
    output: str

    def __str__(self) -> str:
        return (
            f"Output {self.output!r} is state that is carried in 16 bits, and one step cannot show whether it stalls "
            f"later. {_MAKE_A_STEP}, whose state is followed over many."
        )


@dataclass(frozen=True)
class UpdatesInTheRegime(Reason):
    def __str__(self) -> str:
        return (
            f"A regime runs a step that is written by hand like any other code, its update included. {_MAKE_A_STEP} "
            "for the regime's FP32 optimizer, master weights, loss scale and rounding of updates."
        )


class Pair(NamedTuple):
    """An output's update, and the argument that it replaces."""

    update: Update
    before: np.ndarray


@dataclass(frozen=True)
class HandStepCall(Call):
    """The outputs `fed_back` are the next call's parameters, and lose what the regime's format for those does."""

    fed_back: frozenset[str] = frozenset()

    def outputs(self, regime: Regime, *interceptors: Interceptor | None) -> Outputs:
        return self.stored(regime, super().outputs(regime, *interceptors))

    def stored(self, regime: Regime, outputs: Outputs) -> Outputs:
        if self.as_written or regime.param_format.bits >= 32:
            return outputs
        stored = as_stored({name: outputs[name].astype(np.float32) for name in sorted(self.fed_back)}, regime)
        return {name: np.asarray(stored[name], np.float64) if name in stored else y for name, y in outputs.items()}


class HandStepReference(Reference):
    def __init__(
        self, call: Call, given: Call | None, logits: bool | str | None, budget: float, candidates: Candidates
    ) -> None:
        self._candidates = candidates
        super().__init__(call, given, logits, budget)

    def run(self, call: Call, regime: Regime) -> RegimeRun:
        run = super().run(call, regime)
        doubts = [doubt for doubt in run.doubts if not (self.weights and isinstance(doubt, JudgedByNewWeights))]
        if run.distance.error <= self._budget:
            doubts += self._about_updates(run.outputs)
        return dataclasses.replace(run, doubts=doubts)

    def _reading(self, logits: bool | str | None, exact: Outputs) -> Reading:
        reading = super()._reading(logits, exact)
        candidates = {name: updates for name, updates in self._candidates.items() if name in self.fp32}
        pairs = {name: _paired(self.fp32[name], updates, self.call.arrays) for name, updates in candidates.items()}
        self._possible = {name: pair.before for name, pair in pairs.items() if pair and pair.update.proof is Proof.NONE}
        self.pairs = {name: pair for name, pair in pairs.items() if pair and name not in self._possible}

        best = max((pair.update.proof for pair in self.pairs.values()), default=None)
        self.weights = {name: pair.before for name, pair in self.pairs.items() if pair.update.proof is best}
        self._state = {name: pair.before for name, pair in self.pairs.items() if name not in self.weights}
        if not self.pairs:
            return reading
        changes = ({name: each[name] - pair.before for name, pair in self.pairs.items()} for each in (self.fp32, exact))
        return ChangeReading(**vars(reading), groups=[self.weights, self._state], noise=vanishing(*changes))

    def _about_updates(self, outputs: Outputs) -> list[Reason]:
        doubts: list[Reason] = []
        if self.weights and all(np.array_equal(self.fp32[name], x) for name, x in self.weights.items()):
            doubts.append(NoWeightMoves())
        doubts += [NarrowState(name) for name in self._state if narrow_dtype(self.outputs[name], outputs[name])][:1]
        shares = {name: erased_share(x, self.outputs[name], outputs[name]) for name, x in self._possible.items()}
        doubts += [MayBeAnUpdate(name, share) for name, share in shares.items() if share >= _MUCH][:1]
        return doubts


class HandStepSubject(FunctionSubject):
    truth: HandStepReference
    call: HandStepCall

    def measure(self, regimes: Sequence[Regime]) -> list[Measurement]:
        return list(map(self._with_advice, super().measure(regimes)))

    def diagnose(self, measured: Measurement, *, by_witness: bool) -> Diagnosis:
        if cause := self._blame_storage(measured):
            return Diagnosis(cause, *self.operations([measured.regime]))
        cause, table = super().diagnose(measured, by_witness=by_witness)
        lines = {pair.update.line for pair in self.truth.pairs.values()}
        if isinstance(measured.distance, ChangeDistance) and cause.op in ("add", "sub") and cause.line in lines:
            cause = dataclasses.replace(cause, phase=UPDATE)
        return Diagnosis(cause, table)

    def _with_advice(self, measured: Measurement) -> Measurement:
        if not self.truth.weights or measured.regime.as_written or measured.error <= self.limits.budget:
            return measured
        return dataclasses.replace(measured, remarks=[*measured.remarks, UpdatesInTheRegime()])

    def _blame_storage(self, measured: Measurement) -> Cause | None:
        """If FP32's own outputs are over the budget once they are stored, and most of the way to the regime's error."""
        alone = self.truth.distance(self.call.stored(measured.regime, self.truth.outputs))
        if not (isinstance(alone, ChangeDistance) and self.limits.budget < alone.error > measured.error / 2):
            return None
        line = next(
            pair.update.line for name, pair in self.truth.pairs.items() if alone.output in (name, scope_of(name))
        )
        return Cause(ERASED, alone.output, "add", line or None, UPDATE, is_confirmed=True, is_beyond_rules=True)


def as_hand_step(call: Call, given: Call | None, logits: bool | str | None, limits: Limits) -> HandStepSubject | None:
    """None if no output could be the new value of an argument."""

    def results(arrays: Sequence[Any]) -> Mapping[str, Any]:
        if not call.as_written:
            arrays = [at_least_float32(x) if is_narrow_float(x) else x for x in arrays]
        with np.errstate(over="ignore"):  # JAX casts constants in NumPy, and an overflow is the audit's to report
            return jax.tree.map(jax.numpy.asarray, by_path(*call.fn(*call.rebuild(arrays))))

    parameters = len(split_arrays(call.rebuild(call.arrays)[:1])[0])
    if not (candidates := possible_updates(results, call.arrays, parameters)):
        return None
    truth = HandStepReference(call, given, logits, limits.budget, candidates)
    fed_back = frozenset(name for name, pair in truth.pairs.items() if pair.update.place < parameters)
    stepping = HandStepCall(**vars(call), fed_back=fed_back)
    return HandStepSubject(truth, InJax(stepping), limits, stepping)


@np.errstate(all="ignore")
def _paired(after: np.ndarray, updates: Sequence[Update], arrays: Sequence[Any]) -> Pair | None:
    """With the nearest argument. None if the change is larger than the output, which then shows any error itself."""

    def sample(x: Any) -> np.ndarray:
        return np.asarray(x).ravel()[:: after.size // _SAMPLE + 1].astype(np.float64)

    def distance(update: Update) -> tuple[float, int]:
        return float(np.linalg.norm(sample(after) - sample(arrays[update.place]))), -update.proof

    if after.shape != arrays[updates[0].place].shape:  # its padding was left out, so it has a value for each token
        return None
    nearest = min(updates, key=distance)
    before = np.asarray(arrays[nearest.place], np.float64)
    return Pair(nearest, before) if np.linalg.norm(after - before) <= np.linalg.norm(after) < math.inf else None
