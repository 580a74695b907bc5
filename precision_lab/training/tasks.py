"""What is trained: a user's `Task`, and the `Problem` of pure functions that every task comes down to."""

import functools
import math
import numbers
import pkgutil
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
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
from precision_lab.training.checkpoints import digest, named_arrays
from precision_lab.training.networks import network_of
from precision_lab.training.step import Objective
from precision_lab.transforms.autocast import call_in, survey_of
from precision_lab.transforms.markers import scope

Examples = tuple[Any, Any]  # (inputs, targets): pytrees of arrays whose first axis counts examples
# run(fn, params, shared, *examples) is `fn` of the regime that is being evaluated and the rest, compiled.
RunInRegime = Callable[..., Any]

_FINGERPRINTED = 8  # examples of a generated task


@dataclass(frozen=True, kw_only=True)
class Task:
    """A model, a loss and data, all in plain FP32, for `pl.run("train", task=…)` or `task=package.module:name`.

    `model` is a Linen module, or a function that builds an NNX module from `rngs` or an Equinox one from `key`.
    It is called on the inputs; an Equinox module, on each example. `loss(outputs, targets)` gives one number for
    the examples that it is shown: a batch in training, and in evaluation all of `held_out` at once. So does each
    of `metrics`, which is not traced and may use NumPy or scikit-learn.

    `held_out` is a pair (inputs, targets) of arrays or pytrees of arrays, with examples along the first
    axis. `train` is another, shuffled anew for each epoch, or else a function `train(rng, size)` that
    draws such a pair with a NumPy generator.

    A Linen module is told its mode if it takes `train`, `training`, `is_training` or `deterministic`. An Equinox
    module may hold no state. The outputs for all of `held_out` must fit in memory. Microbatches count equally, so
    with a masked loss only `microbatches=1` weighs every token alike. A recipe with one scale for each tensor takes
    it from the batch, so its scores can move with the batch size.
    """

    model: Any
    loss: Callable[[Any, Any], jax.Array]
    train: Examples | Callable[[np.random.Generator, int], Examples]
    held_out: Examples
    metrics: Mapping[str, Callable[[Any, Any], Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Problem:
    start: Callable[[int], tuple[Params, Any]]  # from a seed, the parameters and the model's other state
    objective: Objective
    plain_loss: Callable[..., jax.Array]  # the objective's, in plain FP32 and with no stacks, to search for an overflow
    sites: Sequence[Site]
    evaluate: Callable[[RunInRegime, Params, Any], dict[str, float]]  # over all the held-out data; `loss` comes first
    count: Callable[[Any], int]  # from a batch's targets, the denominator of its loss
    draw: Callable[[int, int, int], Examples]  # from a seed and a position in the data, that many examples
    identity: Mapping[str, Any]  # for the manifest
    export: Callable[[Path, Params], None] | None = None
    held_out_bytes: int = 0  # of the outputs that evaluation keeps
    stacks: Callable[[Regime], Sequence[Paths]] = lambda regime: ()  # in which the objective takes its parameters
    # A staged model's, for statistics. It has no other state, so neither this nor its `plain_loss` takes any.
    staged_backward: StagedBackward | None = None


def shuffled(examples: Examples) -> Callable[[int, int, int], Examples]:
    """Draws from one permutation after another. It keeps no state, so a position is all that resuming needs."""
    total = _length(examples)
    order = functools.lru_cache(2)(lambda seed, epoch: np.random.default_rng([seed, 1, epoch]).permutation(total))

    def draw(seed: int, position: int, size: int) -> Examples:
        rows = np.array([order(seed, i // total)[i % total] for i in range(position, position + size)])
        return take(examples, rows)

    return draw


def take(examples: Any, rows: Any) -> Any:
    return jax.tree.map(lambda array: array[rows], examples)


def find_task(spec: Any) -> Task:
    """From a `Task`, a function that returns one, or the import path of either."""
    found = _imported(spec) if isinstance(spec, str) else spec
    if not isinstance(task := found() if callable(found) else found, Task):
        named = f"task={spec}" if isinstance(spec, str) else "The task"
        raise InputError(f"{named} is a {type(task).__name__}. Name a precision_lab.Task, or a function giving one.")
    return task


def _imported(path: str) -> Any:
    if "" not in sys.path and str(Path.cwd()) not in sys.path:  # as `python -m` has it, and a console script has not
        sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        if not isinstance(error, ImportError) and any(frame.name == "<module>" for frame in frames):
            raise  # from the task's own code, so its traceback is wanted
        raise InputError(f"Cannot import task={path}: {error}. Install it, or run from its folder.") from None


def task_problem(task: Task, name: str, batch_size: int) -> Problem:
    held_out = _checked(task.held_out, "held_out")
    if callable(generate := task.train):
        known = _checked(generate(np.random.default_rng(0), _FINGERPRINTED), "train")

        def draw(seed: int, position: int, size: int) -> Examples:
            return _checked(generate(np.random.default_rng([seed, 1, position]), size), "train", size)
    else:
        known = _checked(generate, "train")
        draw = shuffled(known)  # type: ignore[assignment]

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
        parts = [jax.device_get(run(predict_in, params, state, batch)) for batch in batches]
        outputs = jax.tree.map(lambda *each: np.concatenate(each), *parts) if len(parts) > 1 else parts[0]
        del parts
        loss = float(run(loss_in, {}, outputs, targets))
        return {"loss": loss, **_metrics(task.metrics, outputs, targets, loss)}

    params, state = network.start(0)
    if not params:
        raise InputError(f"The model of task={name} has no parameters, so there is nothing to train.")
    inputs, targets = held_out
    shapes_for = functools.partial(jax.eval_shape, predict, params, state)
    size = batch_size if _is_by_example(shapes_for, held_out, batch_size) else _length(held_out)
    batches = [take(inputs, slice(i, i + size)) for i in range(0, _length(held_out), size)]
    shapes = shapes_for(batches[0])
    if getattr(jax.eval_shape(loss_of, {}, shapes, take(targets, slice(size))), "shape", None) != ():
        raise _not_one_number("loss")
    identity = {
        "name": name,
        "parameters": sum(x.size for x in params.values()),
        "fingerprint": digest(named_arrays({"params": params, "train": known, "held_out": held_out}))[:16],
    }
    return Problem(
        start=network.start,
        objective=_in_any_regime(objective),
        plain_loss=lambda *args: objective(*args)[0],
        sites=list(survey_of(objective, params, state, *draw(0, 0, 1)).sites),
        evaluate=evaluate,
        count=_length,
        draw=draw,
        identity={"model": identity},
        held_out_bytes=len(batches) * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes)),
    )


def _in_any_regime(fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda regime, *args: call_in(regime, fn, *args)


def _is_by_example(shapes_for: Callable[[Any], Any], examples: Examples, size: int) -> bool:
    """Whether the outputs of batches join along their first axis. A model's own auxiliary loss, for one, does not."""
    total, size = _length(examples), min(size, _length(examples))
    parts, wholes = (jax.tree.leaves(shapes_for(take(examples[0], slice(rows)))) for rows in (size, total))
    return len(parts) == len(wholes) and all(
        part.shape[:1] == (size,) and whole.shape == (total, *part.shape[1:])
        for part, whole in zip(parts, wholes, strict=True)
    )


def _metrics(metrics: Mapping[str, Callable[..., Any]], outputs: Any, targets: Any, loss: float) -> dict[str, float]:
    """They measure the regime, so they are no part of it: they read its outputs in FP32 at least."""
    taken = {"loss", "loss_start", *(f"{name}_fp32" for name in ["loss", *metrics])}  # as columns of the summary
    metrics = {name + "_metric" * (name in taken): metric for name, metric in metrics.items()}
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


def _checked(examples: Any, key: str, size: int | None = None) -> Examples:
    if not isinstance(examples, tuple | list) or len(examples) != 2:
        raise InputError(f"A Task's {key} must be a pair (inputs, targets).")
    arrays = jax.tree.map(np.asarray, tuple(examples))
    lengths = {len(x) if x.ndim else 0 for x in jax.tree.leaves(arrays)} | ({size} if size else set())
    if len(lengths) != 1 or 0 in lengths or not jax.tree.leaves(arrays[1]):
        raise InputError(
            f"A Task's {key} needs inputs and targets in arrays with one nonzero first axis, not {sorted(lengths)}."
        )
    with jax.enable_x64(False):  # so that a regime that turns float64 on reads the same data as the rest
        return jax.tree.map(lambda x: x.astype(jax.dtypes.canonicalize_dtype(x.dtype), copy=False), arrays)


def _length(examples: Any) -> int:
    return len(jax.tree.leaves(examples)[0])
