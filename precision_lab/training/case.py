"""One step that is about to be taken, with all that it takes to take it in any regime."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from precision_lab.gradients.backward import Params
from precision_lab.training.optimizer import Optimizer, Signal, norm_and_finiteness, whole_update
from precision_lab.training.state import TrainState


@dataclass(frozen=True)
class Case:
    objective: Callable[..., tuple[jax.Array, Any]]  # (params, model_state, *batch) → (loss, next state), in plain FP32
    optimizer: Optimizer
    state: TrainState
    batch: tuple[Any, ...]
    line: str = ""  # where the caller made the step, for a fault that lies in no other line of theirs
    fraction: float = 1.0  # of the step's loss, where the batch is one of several
    planned_steps: int | None = None  # of the whole run, where that is known. A fault that comes later is none

    def loss_at(self, params: Params) -> jax.Array:
        return self.objective(params, self.state.model_state, *self.batch)[0]

    def signal(self, loss: Any, gradients: Params) -> Signal:
        norm, is_finite = norm_and_finiteness(gradients)
        rate = self.optimizer.rate_at(self.state.step)
        return Signal(gradients, norm, is_finite, rate, loss, jnp.float32(1), self.loss_at)

    def as_function(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """Both passes and the optimizer as one function, with its arguments, for what only reads their operations."""

        def step(params: Params, moments: Any, model_state: Any, *batch: Any) -> Any:
            (loss, _), gradients = jax.value_and_grad(self.objective, has_aux=True)(params, model_state, *batch)
            norm = jnp.zeros_like(loss)  # which the step works out for itself, in FP32
            signal = Signal(gradients, norm, True, self.optimizer.rate_at(self.state.step), loss, 1.0, self.loss_at)
            return whole_update(params, moments, signal, self.optimizer)

        return step, (self.state.params, self.state.optimizer, self.state.model_state, *self.batch)
