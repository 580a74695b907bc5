"""What a regime does to a step once it has its gradients, and which part of that is at fault.

The regime and FP32 are given the same gradients, FP32's. So a gradient's noise is judged once, and not again where
Adam's first step makes a whole entry of it. Both make two updates, as the second shows what the stored state has lost.
A narrow state that passes is then followed over a long run.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from precision_lab.analysis.outputs import Outputs
from precision_lab.analysis.ranges import UPDATE, operations
from precision_lab.analysis.ranking import nan_as_worst
from precision_lab.analysis.steps import (
    LOSS,
    Aspect,
    StepDistance,
    first_nonfinite,
    stuck_state,
    update_distance,
    worst,
)
from precision_lab.analysis.verdicts import Peak, least_room
from precision_lab.numerics.dtypes import is_float, is_narrow_float
from precision_lab.numerics.formats import FP32
from precision_lab.numerics.loss_scale import all_finite
from precision_lab.numerics.policy import cast_floats, in_dtypes_of
from precision_lab.numerics.presets import fp32_like, get_regime
from precision_lab.numerics.regime import Regime
from precision_lab.numerics.sites import OPTIMIZER
from precision_lab.subjects.calls import Call, named
from precision_lab.subjects.causes.by_line import Experiments
from precision_lab.subjects.causes.by_part import is_cure
from precision_lab.subjects.causes.cause import (
    EPSILON,
    ERASED,
    NO_DECAY,
    ROUNDING,
    STALLED,
    STORED_STATE,
    STORED_WEIGHTS,
    Cause,
)
from precision_lab.subjects.steps.exact import ExactUpdates, Step, change, in_fp32
from precision_lab.subjects.steps.long_run import LongRun
from precision_lab.training.optimizer import is_left_wide, with_wide_optimizer
from precision_lab.training.state import TrainState, restated, widths_of
from precision_lab.transforms.casting import destroyed_constants, format_of
from precision_lab.transforms.counterfactuals import uncast
from precision_lab.transforms.modules import scope_of
from precision_lab.transforms.walker import Handler, Operation, Value

ARITHMETIC, STATE, WEIGHTS = "arithmetic", "state", "weights"  # the parts of an update that can be narrow

_NO_ERROR = StepDistance(0.0, {}, aspect=Aspect.UPDATE)


class Updates:
    """`outputs` are FP32's loss and gradients. Those that are `vanishing` hold nothing but noise."""

    def __init__(self, exact: ExactUpdates, outputs: Outputs, vanishing: Collection[str], budget: float) -> None:
        self._exact, self._case, self._vanishing, self._budget = exact, exact.case, vanishing, budget
        self._gradients = cast_floats(dict(outputs), FP32.dtype)
        self._loss = float(self._gradients.pop(LOSS))
        self._first = exact.stretch(exact.state, self._loss, self._gradients)
        self._distance, self._operations = functools.cache(self._run), functools.cache(self._probed)
        self._long_run = functools.cache(functools.partial(LongRun, exact, self._loss, self._gradients, vanishing))

    @property
    def moves(self) -> bool:
        return self._first is not None

    @property
    def is_finite_in_fp32(self) -> bool:
        return not self._first or bool(all_finite(self._first.after.params))

    def distance(self, regime: Regime) -> StepDistance:
        regime = _for_updates(regime)
        return self._distance(regime, self._narrow_parts(regime))

    def operations(self, regime: Regime) -> pd.DataFrame:
        """Those of a library's optimizer have the line at which the caller made the step."""
        table = self._operations(_for_updates(regime))
        return table.assign(line=table.line.replace("", self._case.line))

    def call(self, regime: Regime) -> Call:
        """The optimizer's arithmetic in the step that makes an update."""
        state = self._first.last if self._first else self._exact.state
        if regime.as_written:
            given = self._case.state
            params, moments = in_dtypes_of((given.params, given.optimizer), (state.params, state.optimizer))
            state = state._replace(params=params, optimizer=moments)
        with widths_of(regime):
            return self._exact.call(regime, state, self._loss, self._gradients)

    def least_room(self, regime: Regime) -> Peak | None:
        """In the optimizer's arithmetic, and in what is stored."""
        regime = _for_updates(regime)
        parts = self._narrow_parts(regime)
        peaks = [least_room(self._operations(regime))] if ARITHMETIC in parts else []
        if self._first and parts:
            stored, after = self._stored(regime), self._first.after
            pairs = zip(*(jax.tree.leaves((state.params, state.optimizer)) for state in (stored, after)), strict=True)
            for like, x in pairs:
                if is_narrow_float(like) and 0 < (size := float(jnp.abs(x).max(initial=0))) < math.inf:
                    peaks.append(Peak(OPTIMIZER, "convert_element_type", size, float(jnp.finfo(like.dtype).max) / size))
        return min(filter(None, peaks), key=lambda peak: peak.headroom, default=None)

    def cause(self, regime: Regime) -> Cause:
        """The part that does the most harm when it alone is narrow."""
        regime = _for_updates(regime)
        parts = self._narrow_parts(regime)
        alone = {part: self._distance(regime, (part,)) for part in parts}
        part = max(alone, key=lambda part: nan_as_worst(alone[part].error))
        if STATE in alone and alone[part].aspect is alone[STATE].aspect is Aspect.STALL:  # an optimizer's own casts
            part = STATE
        others = tuple(other for other in parts if other != part)
        fault, left = self.distance(regime).error, self._distance(regime, others).error
        is_confirmed = not alone[part].error <= self._budget or is_cure(nan_as_worst(fault), left, self._budget)
        line = self._case.line or None
        cause = Cause(ROUNDING, OPTIMIZER, line=line, phase=UPDATE, left=left, is_confirmed=is_confirmed)
        if part == ARITHMETIC:
            found = self._vanished_epsilon(regime) or self._cause_by_line(regime) or cause
            return dataclasses.replace(found, line=found.line or line, phase=UPDATE)
        if part == WEIGHTS:
            kind = STORED_WEIGHTS if alone[part].nonfinite else ERASED
            return dataclasses.replace(cause, kind=kind, scope=scope_of(alone[part].output or ""), op="add")
        kind = {Aspect.DECAY: NO_DECAY, Aspect.STALL: STALLED}.get(alone[part].aspect, STORED_STATE)
        is_its_own_choice = self.distance(get_regime("fp32")).error > self._budget
        return dataclasses.replace(cause, kind=kind, op="convert_element_type", is_beyond_rules=is_its_own_choice)

    def _stored(self, regime: Regime) -> TrainState:
        with widths_of(regime):
            return restated(self._case.state, regime, self._case.optimizer)

    def _narrow_parts(self, regime: Regime) -> tuple[str, ...]:
        stored = self._stored(regime)
        are_narrow = {
            ARITHMETIC: self._exact.has_own_casts or not is_left_wide(regime),
            STATE: any(map(is_narrow_float, jax.tree.leaves(stored.optimizer))),
            WEIGHTS: any(map(is_narrow_float, stored.params.values())),
        }
        return tuple(part for part, is_narrow in are_narrow.items() if is_narrow)

    def _start(self, regime: Regime, narrow: Collection[str]) -> TrainState:
        """Stochastic rounding adds an update in full on average, so there the weights are judged by that."""
        state = self._stored(regime)
        if STATE not in narrow:
            state = state._replace(optimizer=self._exact.state.optimizer)
        if WEIGHTS not in narrow or regime.update_rounding == "stochastic":
            return state._replace(params=cast_floats(state.params, FP32.dtype), compensation=None)
        if state.compensation is not None:
            state = state._replace(compensation=jax.tree.map(_usual_compensation, state.params))
        return state

    def _run(self, regime: Regime, narrow: Collection[str]) -> StepDistance:
        if not narrow:  # the very computation of the reference
            return _NO_ERROR
        exact, state, found = self._exact, self._start(regime, narrow), [_NO_ERROR]
        optimizer = self._case.optimizer
        if ARITHMETIC not in narrow:
            optimizer, regime = exact.optimizer, with_wide_optimizer(regime).model_copy(update={"as_written": False})
        step = exact.compiled(optimizer, regime)

        def after(step: Step, state: TrainState, count: int, gradients: Any) -> TrainState:
            for _ in range(count):
                state = step(state, self._loss, gradients)
            return state

        reference = in_fp32(state)._replace(optimizer=exact.state.optimizer)
        for _ in range(2):
            if not (stretch := exact.stretch(reference, self._loss, self._gradients)):
                return worst(*found)
            moved = after(step, state, stretch.steps, self._gradients)
            changes = change(reference, stretch.after), change(state, moved)
            found.append(update_distance(Aspect.UPDATE, *changes, self._vanishing))
            found.append(first_nonfinite(Aspect.STATE, _moments(stretch.after), _moments(moved)) or _NO_ERROR)
            reference, state, period = stretch.after, moved, stretch.steps
        if regime.update_rounding == "stochastic" and ARITHMETIC not in narrow:  # under which nothing stalls
            return worst(*found)
        if regime.update_rounding != "stochastic":
            zeros = jax.tree.map(np.zeros_like, self._gradients)
            quiet = after(exact.step, in_fp32(state), period, zeros), after(step, state, period, zeros)
            found.append(stuck_state(_moments(state), *map(_moments, quiet)))
        if worst(*found).error <= self._budget and _moments(state) and set(narrow) != {WEIGHTS}:
            stalled = self._long_run(period).distance(optimizer, regime, state)
            if stalled.error > self._budget:  # its gradients are made up, so a small figure says nothing of this step
                return stalled
        return worst(*found)

    def _probed(self, regime: Regime) -> pd.DataFrame:
        call, fp32 = self.call(regime), fp32_like(regime)
        table = operations(call.trace(fp32, uncast(fp32)), call.trace(regime))
        return table.assign(phase=UPDATE, derivative_of="")

    def _vanished_epsilon(self, regime: Regime) -> Cause | None:
        """If the updates are not finite, and are once no constant that is added can round to zero."""
        readers = []

        def keeping(handler: Handler, op: Operation, operands: Sequence[Value]) -> Sequence[Any]:
            fmt = format_of(regime, op, operands) if op.primitive == "add" else None
            if not fmt or not any(constant.becomes == 0 for constant in destroyed_constants(fmt, regime, op, operands)):
                return handler(op, operands)
            readers.append(op)
            least = Value(np.array(fmt.smallest_normal, np.float32), literal=fmt.smallest_normal)
            return handler(op, [value if value.literal is None else least for value in operands])

        call = self.call(regime)
        if all_finite(call.outputs(regime)) or not all_finite(call.outputs(regime, keeping)):
            return None
        return Cause(EPSILON, readers[0].site.scope, "add", readers[0].line, is_confirmed=True)

    def _cause_by_line(self, regime: Regime) -> Cause | None:
        call = self.call(regime)
        expected = change(self._first.last, self._first.after) if self._first else {}

        def error_of(outputs: Outputs) -> float:
            return update_distance(Aspect.UPDATE, expected, outputs, self._vanishing).error

        if (fault := error_of(call.outputs(regime))) <= self._budget:
            return None
        return Experiments(call, regime, self._operations(regime), error_of).cause(fault)


def _for_updates(regime: Regime) -> Regime:
    """Equal for regimes that make the same of the same gradients."""
    fp32 = get_regime("fp32")
    unread = ("name", "loss_scale", "recipe", "fused", "applied", "widened_lines")
    rules = tuple(rule for rule in regime.rules if rule.role == OPTIMIZER)
    policy = regime.policy.with_output_dtype(FP32.dtype)
    return regime.model_copy(update={key: getattr(fp32, key) for key in unread} | {"rules": rules, "policy": policy})


def _moments(state: TrainState) -> Outputs:
    return named(jax.tree.map(lambda x: x if is_float(x) else None, state.optimizer))


def _usual_compensation(weights: jax.Array) -> jax.Array:
    """In time it is spread over half a step to either side, and erases small updates itself. From zero it would not."""
    _, exponents = np.frexp(np.asarray(weights, np.float32))
    steps = np.ldexp(float(jnp.finfo(weights.dtype).eps), exponents - 1) * (np.asarray(weights) != 0)
    return jnp.asarray(steps * np.random.default_rng(0).uniform(-0.5, 0.5, weights.shape), weights.dtype)
