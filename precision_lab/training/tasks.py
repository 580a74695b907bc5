"""What is trained: a user's `Task`, and the `Problem` of pure functions that every task comes down to."""

import functools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from precision_lab.devices.stacks import Paths
from precision_lab.errors import InputError
from precision_lab.gradients.backward import Params
from precision_lab.gradients.staged import StagedBackward
from precision_lab.numerics.dtypes import at_least_float32, is_float
from precision_lab.numerics.loss_scale import all_finite
from precision_lab.numerics.policy import cast_floats
from precision_lab.numerics.regime import Regime
from precision_lab.numerics.sites import Site
from precision_lab.training.batches import Batches, Examples, Start, batches_of, checked, length, start_of, take
from precision_lab.training.checkpoints import digest, named_arrays
from precision_lab.training.imports import imported
from precision_lab.training.layers import HiddenMatrices, hidden_in_function
from precision_lab.training.nesting import Nesting
from precision_lab.training.networks import network_of
from precision_lab.training.step import Objective
from precision_lab.transforms.autocast import call_stored, survey_of, walker_for
from precision_lab.transforms.markers import scope
from precision_lab.transforms.sources import calling_line
from precision_lab.transforms.walker import Walker

# run(fn, params, shared, *examples) is `fn` of the regime that is being evaluated and the rest, compiled.
RunInRegime = Callable[..., Any]


@dataclass(frozen=True, kw_only=True)
class Task:
    """A model, a loss and data, all in plain FP32, for `pl.run("train", task=…)` or `task=package.module:name`.

    `model` is a Linen module, or a function that builds an NNX module from `rngs` or an Equinox one from `key`.
    It is called on the inputs; an Equinox module, on each example. `loss(outputs, targets)` gives one number for
    the examples that it is shown: a batch in training, and in evaluation all of `held_out` at once. So does each
    of `metrics`, which is not traced and may use NumPy or scikit-learn.

    `held_out` is a pair (inputs, targets) of arrays or pytrees of arrays, with examples along the first
    axis. `train` is another, shuffled anew for each epoch, or else a function `train(rng, size)` that
    draws such a pair with a NumPy generator. It may also be an iterable or an iterator of such pairs, as a Grain
    dataset is, or a function `train(seed)` that makes one. Its batches are taken as they come, and single examples
    are joined into batches. Once it ends, it is read again.

    `optimizer` is any Optax transformation, or a function from the run's schedule to one. It takes the place of the
    keys that describe one, clipping included, and sees the parameters in the model's own tree.

    A Linen module is told its mode if it takes `train`, `training`, `is_training` or `deterministic`. An Equinox
    module may hold no state. The outputs for all of `held_out` must fit in memory. Microbatches count equally, so
    with a masked loss only `microbatches=1` weighs every token alike. A recipe with one scale for each tensor takes
    it from the batch, so its scores can move with the batch size.
    """

    model: Any
    loss: Callable[[Any, Any], jax.Array]
    train: Examples | Callable[[np.random.Generator, int], Examples] | Iterable[Any] | Callable[..., Iterable[Any]]
    held_out: Examples
    metrics: Mapping[str, Callable[[Any, Any], Any]] = field(default_factory=dict)
    optimizer: Any = None
    line: str = field(default_factory=calling_line, init=False, compare=False, repr=False)  # where it was made

    @functools.cached_property
    def start(self) -> Start | None:
        """Kept, since only now is an iterator at its beginning, and the task may be run again."""
        return start_of(self.train, self.held_out)


@dataclass(frozen=True)
class Problem:
    start: Callable[[int], tuple[Params, Any]]  # from a seed, the parameters and the model's other state
    objective: Objective
    plain_objective: Callable[..., Any]  # the same in plain FP32, with no regime and no stacks
    sites: Sequence[Site]
    evaluate: Callable[[RunInRegime, Params, Any], dict[str, float]]  # over all the held-out data; `loss` comes first
    count: Callable[[Any], int]  # from a batch's targets, the denominator of its loss
    batches: Batches
    identity: Mapping[str, Any]  # for the manifest
    export: Callable[[Path, Params], None] | None = None
    held_out_bytes: int = 0  # of the outputs that evaluation keeps
    stacks: Callable[[Regime], Sequence[Paths]] = lambda regime: ()  # in which the objective takes its parameters
    staged_backward: StagedBackward | None = None  # a staged model's, for statistics. It takes no model state
    optimizer: Any = None  # a task's own
    nesting: Nesting | None = None
    hidden_matrices: Callable[[], HiddenMatrices] = dict
    line: str = ""  # of the caller's, for a fault that lies in no other


def find_task(spec: Any) -> Task:
    """From a `Task`, a function that returns one, or the import path of either."""
    found = imported("task", spec) if isinstance(spec, str) else spec
    if not isinstance(task := found() if callable(found) else found, Task):
        named = f"task={spec}" if isinstance(spec, str) else "The task"
        raise InputError(f"{named} is a {type(task).__name__}. Name a precision_lab.Task, or a function giving one.")
    return task


def task_problem(task: Task, name: str, batch_size: int) -> Problem:
    """`batch_size` is that of evaluation."""
    held_out = checked(task.held_out, "held_out")
    batches, known = batches_of(task.train, task.start, held_out, batch_size)
    network = network_of(task.model, take(held_out[0], slice(batch_size)))
    scoped_loss = scope("loss", role="loss")(task.loss)

    @_traced_in_float32
    def objective(params: Params, state: Params, inputs: Any, targets: Any) -> tuple[jax.Array, Params]:
        outputs, state = network.apply(params, state, inputs, True)
        return scoped_loss(outputs, targets), state

    @_traced_in_float32
    def predict(params: Params, state: Params, inputs: Any) -> Any:
        return network.apply(params, state, inputs, False)[0]

    @_traced_in_float32
    def loss_of(params: Params, outputs: Any, targets: Any) -> jax.Array:
        return scoped_loss(outputs, targets)

    predict_in, loss_in = _in_any_regime(predict), _in_any_regime(loss_of)

    def evaluate(run: RunInRegime, params: Params, state: Params) -> dict[str, float]:
        parts = [jax.device_get(run(predict_in, params, state, batch)) for batch in parts_of_inputs]
        outputs = jax.tree.map(lambda *each: np.concatenate(each), *parts) if len(parts) > 1 else parts[0]
        del parts
        loss = float(run(loss_in, {}, outputs, targets))
        return {"loss": loss, **_metrics(task.metrics, outputs, targets, loss)}

    params, state = network.start(0)
    if not params:
        raise InputError(f"The model of task={name} has no parameters, so there is nothing to train.")
    inputs, targets = held_out
    shapes_for = functools.partial(jax.eval_shape, predict, params, state)
    size = batch_size if _is_by_example(shapes_for, held_out, batch_size) else length(held_out)
    parts_of_inputs = [take(inputs, slice(i, i + size)) for i in range(0, length(held_out), size)]
    shapes = shapes_for(parts_of_inputs[0])
    if getattr(jax.eval_shape(loss_of, {}, shapes, take(targets, slice(size))), "shape", None) != ():
        raise _not_one_number("loss")
    identity = {
        "name": name,
        "parameters": sum(x.size for x in params.values()),
        "fingerprint": digest(named_arrays({"params": params, "train": known, "held_out": held_out}))[:16],
    }
    shapes_of_params = jax.eval_shape(lambda: params)

    def hidden_matrices() -> HiddenMatrices:
        return hidden_in_function(lambda params: predict(params, state, parts_of_inputs[0]), shapes_of_params)

    return Problem(
        start=network.start,
        objective=_in_any_regime(objective),
        plain_objective=objective,
        sites=list(survey_of(objective, params, state, *take(known, slice(1))).sites),
        evaluate=evaluate,
        count=length,
        batches=batches,
        identity={"model": identity},
        held_out_bytes=len(parts_of_inputs) * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes)),
        optimizer=task.optimizer,
        nesting=network.nesting,
        hidden_matrices=hidden_matrices,
        line=task.line,
    )


def _in_any_regime(fn: Callable[..., Any]) -> Callable[..., Any]:
    def in_regime(regime: Regime, *args: Any, walker: Walker | None = None) -> Any:
        return call_stored(walker or walker_for(regime), regime, fn, args, {})

    return in_regime


def _is_by_example(shapes_for: Callable[[Any], Any], examples: Examples, size: int) -> bool:
    """Whether the outputs of batches join along their first axis. A model's own auxiliary loss, for one, does not."""
    total, size = length(examples), min(size, length(examples))
    parts, wholes = (jax.tree.leaves(shapes_for(take(examples[0], slice(rows)))) for rows in (size, total))
    return len(parts) == len(wholes) and all(
        part.shape[:1] == (size,) and whole.shape == (total, *part.shape[1:])
        for part, whole in zip(parts, wholes, strict=True)
    )


def _metrics(metrics: Mapping[str, Callable[..., Any]], outputs: Any, targets: Any, loss: float) -> dict[str, float]:
    """They measure the regime, so they are no part of it: they read its outputs in FP32 at least."""
    taken = {"loss", "loss_start", *(f"{name}_fp32" for name in ["loss", *metrics])}  # as columns of the summary
    metrics = {f"{name}_metric" if name in taken else name: metric for name, metric in metrics.items()}
    names = sorted(metrics)
    outputs, targets = jax.tree.map(_widened, (outputs, targets))
    if not math.isfinite(loss) and not all_finite(outputs):  # the argmax of NaNs would still score an accuracy
        return dict.fromkeys(names, math.nan)
    # A product of counts, as in AUC or Matthews' coefficient, soon passes 32 bits.
    with jax.enable_x64(), jax.default_matmul_precision("highest"):
        return {name: _one_number(name, metrics[name](outputs, targets)) for name in names}


def _widened(x: np.ndarray) -> jax.Array:
    return at_least_float32(x) if is_float(x) else jnp.asarray(x)


def _one_number(name: str, score: Any) -> float:
    if not isinstance(score, numbers.Real) and getattr(score, "shape", None) != ():
        raise _not_one_number(name)
    return float(score)


def _not_one_number(name: str) -> InputError:
    return InputError(f"A Task's {name} must give one number for all the examples. Return its .mean().")


def _traced_in_float32(fn: Callable[..., Any]) -> Callable[..., Any]:
    """With float64 on, dropout would draw other masks. The cast rounds nothing: a regime drops it."""

    def traced(*args: Any) -> Any:
        args = cast_floats(args, np.dtype(np.float32))
        with jax.enable_x64(False):
            return fn(*args)

    return traced
