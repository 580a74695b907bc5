"""An optimizer's state over thousands of steps, in FP32 and as a regime keeps it.

A sum, a slow average or a long accumulation is sound at first. It stalls once a step adds less than its last digit.
There is only one batch, so the run is made on that batch's gradients, varied as training varies them. It takes a
corner of each tensor, and so costs the same for a model of any width.
"""

import contextlib
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from precision_lab.analysis.steps import StepDistance, stalled_state
from precision_lab.devices.compiler import jit
from precision_lab.gradients.backward import Params
from precision_lab.numerics.dtypes import is_float
from precision_lab.numerics.formats import FP32
from precision_lab.numerics.policy import cast_floats, in_dtypes_of
from precision_lab.numerics.presets import get_regime
from precision_lab.numerics.regime import Regime
from precision_lab.subjects.steps.exact import MOST_STEPS, ExactUpdates, stepping
from precision_lab.subjects.witnesses import REFUSALS
from precision_lab.training.optimizer import Optimizer
from precision_lab.training.state import TrainState, widths_of
from precision_lab.transforms.modules import named_leaves

_STEPS = 2 * MOST_STEPS
_CORNER = 64  # values of a tensor, at the most


class LongRun:
    """`period` is the number of steps from one update to the next. `vanishing` gradients hold nothing but noise."""

    def __init__(
        self, exact: ExactUpdates, loss: float, gradients: Params, vanishing: Collection[str], period: int
    ) -> None:
        self._exact, self._loss, self._period = exact, loss, period
        self._steps = min(_STEPS, exact.case.planned_steps or _STEPS)
        gradients = {name: np.zeros_like(x) if name in vanishing else x for name, x in gradients.items()}
        self._params, self._gradients = exact.state.params, gradients
        with contextlib.suppress(*REFUSALS):  # an optimizer that holds arrays of the weights' shapes takes them whole
            corners = jax.tree.map(_corner, (exact.state.params, gradients))
            jax.eval_shape(lambda params, gradients: self._exact_step(self._fresh(params), gradients), *corners)
            self._params, self._gradients = corners

    def distance(self, optimizer: Optimizer, regime: Regime, like: TrainState) -> StepDistance:
        """For a state that is stored `like` that one. It is given FP32's weights, so that only its own fault shows."""
        start = self._fresh(self._params)
        step = stepping(optimizer, regime, lambda params: jnp.float32(self._loss))

        def advance(carry: tuple[TrainState, Any], variation: Any) -> Any:
            exact, moments = carry
            gradients = jax.tree.map(lambda x: x * jnp.resize(variation, x.shape), self._gradients)
            params = in_dtypes_of(like.params, exact.params)
            state = TrainState(exact.step, params, None, moments, rounding_key=like.rounding_key)
            expected, found = self._exact_step(exact, gradients), step(state, self._loss, gradients).optimizer
            trees = (start.optimizer, exact.optimizer, expected.optimizer, moments, found)
            return (in_dtypes_of(exact, expected), found), jax.tree.map(_sizes, *trees)

        def run(variations: jax.Array) -> Any:
            return jax.lax.scan(advance, (start, in_dtypes_of(like.optimizer, start.optimizer)), variations)[1]

        with widths_of(regime):
            sizes = named_leaves(jit(run)(self._variations()))
        return stalled_state({name: np.asarray(x, np.float64) for name, x in sizes.items()})

    def _fresh(self, params: Params) -> TrainState:
        moments = cast_floats(self._exact.optimizer.init(params), FP32.dtype)
        return TrainState(jnp.int32(0), params, None, jax.tree.map(jnp.asarray, moments))

    def _exact_step(self, state: TrainState, gradients: Params) -> TrainState:
        step = stepping(self._exact.optimizer, get_regime("fp32"), lambda params: jnp.float32(self._loss))
        return step(state, self._loss, gradients)

    def _variations(self) -> np.ndarray:
        """Factors for each step's gradients, which are as noisy as they are large, and halve over a whole run.

        The batches that go into one update are alike, but that the later half give three times the gradient. Noise
        among them would now and then nudge an accumulator that has stalled.
        """
        steps = np.arange(self._steps)
        is_later = steps % self._period >= self._period // 2
        sizes = np.where(is_later, 1, 1 / 3) * 0.5 ** (steps / _STEPS)
        noise = np.random.default_rng(0).standard_normal((self._steps, _CORNER))[steps // self._period]
        return (sizes[:, None] * (1 + noise)).astype(np.float32)


def _corner(x: Any) -> Any:
    side = math.floor(_CORNER ** (1 / max(x.ndim, 1)) + 1e-9)
    return x[(slice(side),) * x.ndim]


def _sizes(start: Any, exact_before: Any, exact: Any, before: Any, found: Any) -> jax.Array | None:
    """Of one step: the error of the entries that have stalled, and the way that FP32's have come from the start."""
    if not is_float(found):
        return None
    is_stalled = ((found == before) & (exact != exact_before)) | ~jnp.isfinite(found)
    way = exact - start
    error = found.astype(FP32.dtype) - start.astype(found.dtype).astype(FP32.dtype) - way
    return jnp.stack([_norm(jnp.where(is_stalled, error, 0)), _norm(way)])


def _norm(x: jax.Array) -> jax.Array:
    """The squares of a second moment could underflow."""
    unit = jnp.abs(x).max(initial=FP32.smallest_normal)
    return unit * jnp.sqrt(jnp.sum((x / unit) ** 2))
