"""A step's optimizer in FP32, with its own casts ignored: the reference for an update."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from precision_lab.analysis.steps import Arrays
from precision_lab.devices.compiler import jit
from precision_lab.gradients.backward import Params
from precision_lab.numerics.formats import FP32
from precision_lab.numerics.loss_scale import all_finite
from precision_lab.numerics.policy import cast_floats, in_dtypes_of
from precision_lab.numerics.presets import get_regime
from precision_lab.numerics.regime import Regime
from precision_lab.subjects.calls import Call, named
from precision_lab.training.case import Case
from precision_lab.training.optimizer import Optimizer, Signal, Updates, whole_update
from precision_lab.training.state import TrainState, moments_to_read, widened, widths_of
from precision_lab.training.step import Passes, update
from precision_lab.transforms.autocast import walker_for
from precision_lab.transforms.counterfactuals import nudged, uncast
from precision_lab.transforms.survey import Survey

MOST_STEPS = 2048  # that an optimizer is given to make an update

_SECOND_MOMENT = jax.tree_util.GetAttrKey("nu")

Step = Callable[[TrainState, Any, Params], TrainState]  # from a loss and its gradients


class Stretch(NamedTuple):
    """The steps up to an update. `MultiSteps` makes none for a while, and nor does a warmup from zero."""

    steps: int
    last: TrainState  # before the last of them
    after: TrainState


class ExactUpdates:
    def __init__(self, case: Case) -> None:
        self.case, self._fp32 = case, get_regime("fp32")
        self.state = in_fp32(case.state)
        zeros = jax.tree.map(jnp.zeros_like, self.state.params)
        self.call(self._fp32, self.state, 0.0, zeros).show(self._fp32, survey := Survey(self._fp32))
        self.has_own_casts = bool(survey.written)
        self.optimizer: Optimizer = _Uncast(case.optimizer) if self.has_own_casts else case.optimizer
        self.step = self.compiled(self.optimizer, self._fp32)
        # JAX may have rounded a constant before tracing, as an epsilon to zero.
        if survey.narrowed and not all_finite(self.step(self._fresh, 0.0, zeros).params):
            self.optimizer = _Uncast(case.optimizer, nudges=True)
            self.step = self.compiled(self.optimizer, self._fp32)

    def compiled(self, optimizer: Optimizer, regime: Regime) -> Step:
        program = jit(stepping(optimizer, regime, self.case.loss_at))

        def run(state: TrainState, loss: Any, gradients: Params) -> TrainState:
            with widths_of(regime):
                return program(state, loss, gradients)

        return run

    def stretch(self, state: TrainState, loss: Any, gradients: Params) -> Stretch | None:
        for steps in range(1, MOST_STEPS + 1):
            after = self.step(state, loss, gradients)
            if not all(np.array_equal(x, after.params[name]) for name, x in state.params.items()):
                return Stretch(steps, state, after)
            state = after
        return None

    def first_update(self, gradients: Arrays) -> Arrays:
        """From a fresh state, as momentum would hide for a while what gradients that stay so come to."""
        stretch = self.stretch(self._fresh, 0.0, cast_floats(dict(gradients), FP32.dtype))
        return change(self._fresh, stretch.after if stretch else self._fresh)

    def remembered(self) -> Arrays:
        """The root mean square of earlier gradients, where the state has Optax's second moment `nu`."""
        params = self.state.params
        name_at = dict(jax.tree.leaves_with_path(self.optimizer.nested({name: name for name in params})))
        sizes = {}
        for path, x in jax.tree.leaves_with_path(self.state.optimizer):
            name = name_at.get(path[path.index(_SECOND_MOMENT) + 1 :]) if _SECOND_MOMENT in path else None
            if name and x.shape == params[name].shape:
                sizes[name] = np.sqrt(np.abs(np.asarray(x, np.float64)))
        return sizes

    def call(self, regime: Regime, state: TrainState, loss: Any, gradients: Params) -> Call:
        """The optimizer's arithmetic alone, whose outputs are the updates."""
        case, params = dataclasses.replace(self.case, state=state), widened(regime, state.params)

        def updates(_: None, params: Params, moments: Any, signal: Signal) -> Params:
            return whole_update(params, moments, signal, case.optimizer)[1]

        moments = moments_to_read(regime, case.optimizer, params, state.optimizer)
        arguments = (None, params, moments, case.signal(jnp.float32(loss), in_dtypes_of(params, gradients)))
        return Call.of(updates, arguments, as_written=regime.as_written, stateful=False)

    @functools.cached_property
    def _fresh(self) -> TrainState:
        return self.state._replace(optimizer=self.optimizer.init(self.state.params))


def stepping(optimizer: Optimizer, regime: Regime, loss_at: Callable[[Params], jax.Array]) -> Step:
    def step(state: TrainState, loss: Any, gradients: Params) -> TrainState:
        passes = Passes(jnp.float32(loss), widened(regime, gradients), state.model_state)
        return update(optimizer, regime, state, passes, loss_at)[0]

    return step


def in_fp32(state: TrainState) -> TrainState:
    params, moments = cast_floats((state.full_params, state.optimizer), FP32.dtype)
    return TrainState(state.step, params, state.model_state, moments)


def change(before: TrainState, after: TrainState) -> Arrays:
    """In the weights, with any compensation. Float64 holds it exactly."""

    def weights(state: TrainState) -> Arrays:
        params, compensation = named(state.params), named(state.compensation)
        return {name: x + compensation.get(name, 0) for name, x in params.items()}

    old = weights(before)
    with np.errstate(invalid="ignore"):
        return {name: x - old[name] for name, x in weights(after).items()}


@dataclass(frozen=True)
class _Uncast:
    """An optimizer with its own narrow types ignored. If it `nudges`, its narrow constants are moved off zero."""

    inner: Optimizer
    nudges: bool = False

    def nested(self, params: Params) -> Any:
        return self.inner.nested(params)

    def init(self, params: Params) -> Any:
        return cast_floats(self.inner.init(params), FP32.dtype)

    def rate_at(self, step: jax.Array) -> jax.Array:
        return self.inner.rate_at(step)

    def advance(self, moments: Any, params: Params, signal: Signal) -> tuple[Any, Updates]:
        fp32 = get_regime("fp32")
        walker = dataclasses.replace(walker_for(fp32), undoes_casts=True).through(uncast(fp32))
        if self.nudges:
            walker = walker.through(nudged(lambda number: -1, range(sys.maxsize)))
        advanced, updates = walker.call(whole_update, params, moments, signal, self.inner)
        return advanced, lambda rate: updates
