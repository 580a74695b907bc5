"""`train_step`: the step of `exp=train`, for a loop of the caller's own."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from precision_lab.errors import InputError, warn
from precision_lab.gradients.backward import Params
from precision_lab.numerics.dtypes import is_float
from precision_lab.numerics.loss_scale import DynamicLossScale, NoOpLossScale
from precision_lab.numerics.presets import AS_WRITTEN, regime_for_function
from precision_lab.numerics.regime import Regime
from precision_lab.training.case import Case
from precision_lab.training.delayed import empty_history
from precision_lab.training.named_optimizers import check_transformation
from precision_lab.training.nesting import Nesting
from precision_lab.training.optimizer import FromOptax
from precision_lab.training.state import TrainState, restated, wide_dtype
from precision_lab.training.step import both_passes, update
from precision_lab.transforms.autocast import CastsItself, as_output, call_stored, walker_for
from precision_lab.transforms.equinox_modules import in_layer_scopes, is_array
from precision_lab.transforms.modules import naming, parameter_name, scope_modules
from precision_lab.transforms.sources import calling_line
from precision_lab.transforms.survey import Survey
from precision_lab.transforms.walker import Walker, split_arrays


def train_step(loss: Callable[..., Any], optimizer: Any, *, has_aux: bool = False) -> "TrainStep":
    """A pure function `step(params, opt_state, *batch)`, which returns the next two and the loss.

    `loss(params, *batch)` is written in plain FP32, and `optimizer` is any Optax transformation. `params` is a pytree,
    an Equinox module or an NNX model, and `opt_state` what `optimizer.init` makes of its trained arrays.
    A step whose gradients are not finite changes neither.
    With `has_aux`, as for `jax.value_and_grad`, `loss` returns `(loss, aux)`, and the step has that pair in its last
    place. `aux` is computed in the regime too, and is not judged.

    `compare`, `audit`, `explain` and `find_policy` judge it by its loss, its gradients and the change in its weights.
    Under `autocast` it has the regime's loss scale, master weights, optimizer state and update rounding. Where that
    needs more state, as a dynamic scale does, the `opt_state` that it returns holds it, beside the `.optimizer`'s own.

    >>> import optax
    >>> step, w = train_step(lambda w, x: ((w * x - 1) ** 2).sum(), optax.sgd(0.25)), jnp.zeros(1)
    >>> w, opt_state, loss = step(w, optax.sgd(0.25).init(w), jnp.ones(1))
    >>> w.tolist(), float(loss)
    ([0.5], 1.0)
    """
    check_transformation(optimizer, "The optimizer of a train_step")
    return TrainStep(loss, optimizer, calling_line(), has_aux)


class RegimeState(NamedTuple):
    """An optimizer's state, with what a regime carries from step to step."""

    optimizer: Any
    step: Any
    scale: Any
    rounding_key: Any
    compensation: Any
    history: Any


@dataclass(frozen=True, eq=False)
class TrainStep(CastsItself):
    loss: Callable[..., Any]
    optimizer: Any
    line: str
    has_aux: bool = False
    regime: Regime | None = None  # that it has been cast to

    __name__ = "train_step"

    def __call__(self, params: Any, opt_state: Any, /, *batch: Any, **keywords: Any) -> tuple[Any, Any, Any]:
        case, parts = self._open(params, opt_state, batch, keywords)
        regime, with_aux = self.regime or regime_for_function(AS_WRITTEN), functools.partial(self._objective, parts)

        def objective(regime: Regime, params: Params, model_state: Any, *, walker: Walker | None = None) -> Any:
            arguments: tuple[Any, ...] = (params, model_state, *case.batch)
            if self.regime is None:
                return with_aux(*arguments)
            return call_stored(walker or walker_for(regime), regime, with_aux, arguments, {})

        def loss_at(params: Params) -> jax.Array:
            return objective(regime, params, case.state.model_state)[0].astype(wide_dtype(regime))

        if self.regime:
            _check(case, regime)
        state = restated(case.state, regime, case.optimizer)
        if state.history is None:
            state = state._replace(history=empty_history(objective, regime, state.params, state.model_state))
        passes = both_passes(objective, regime, state, (), np.ones(1, np.float32))
        state, _ = update(case.optimizer, regime, state, passes, loss_at)

        given = (case.state.params, case.state.optimizer)
        weights, moments = jax.tree.map(_no_narrower, (state.params, state.optimizer), given)
        (aux,) = as_output(passes.auxiliary, regime) if self.regime else passes.auxiliary
        value = (passes.loss, aux) if self.has_aux else passes.loss
        return parts.joined(weights, state.model_state), _carried(moments, state), value

    def in_regime(self, regime: Regime) -> "TrainStep":
        return dataclasses.replace(self, regime=regime)

    def case(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Case:
        """That of a call with these arguments, for a question about it."""
        if self.regime:
            raise InputError("This step has been through autocast. Give the step itself, and the regime beside it.")
        if len(args) < 2:
            raise InputError("A train step takes the parameters, the optimizer's state, and then the batch.")
        return self._open(args[0], args[1], args[2:], keywords)[0]

    def _open(self, params: Any, opt_state: Any, batch: Any, keywords: Mapping[str, Any]) -> tuple[Case, "_Parts"]:
        if not isinstance(opt_state, RegimeState):
            opt_state = RegimeState(opt_state, jnp.int32(0), NoOpLossScale(), None, None, None)
        for parts in _ways_to_part(params):
            optimizer = FromOptax(lambda rate: self.optimizer, parts.nesting)
            expected = jax.eval_shape(optimizer.init, parts.trained)
            if parts.trained and _is_laid_out_alike(expected, opt_state.optimizer):
                state = TrainState(params=parts.trained, model_state=parts.rest, **opt_state._asdict())
                state = state._replace(optimizer=jax.tree.map(jnp.asarray, state.optimizer))
                objective = functools.partial(self._judged_objective, parts)
                return Case(objective, optimizer, state, (tuple(batch), dict(keywords)), self.line), parts
        raise InputError(
            "opt_state does not fit these parameters and this optimizer. Make it with optimizer.init(params), of "
            "nnx.state(model, nnx.Param) for an NNX model, or of eqx.filter(model, eqx.is_inexact_array) in Equinox."
        )

    def _objective(
        self, parts: "_Parts", trained: Params, rest: list[Any], batch: Any, keywords: Any
    ) -> tuple[jax.Array, list[Any], Any]:
        model, aux = parts.joined(trained, rest), None
        value = in_layer_scopes(self.loss)(scope_modules(model), *batch, **keywords)
        if self.has_aux:
            if not (isinstance(value, tuple | list) and len(value) == 2):
                raise InputError("With has_aux=True the loss must return a pair: the loss, and anything else.")
            value, aux = value
        if getattr(value, "shape", None) != () or not is_float(value):
            raise InputError(
                "The loss of a train_step must return one float. Take its mean, or give train_step has_aux=True if "
                "it returns a pair of that and anything else."
            )
        return value, parts.rest_of(model), aux

    def _judged_objective(self, parts: "_Parts", *arguments: Any) -> tuple[jax.Array, list[Any]]:
        return self._objective(parts, *arguments)[:2]


def as_train_step(fn: Any) -> TrainStep | None:
    """`fn` itself, or what it has compiled."""
    found = inspect.unwrap(fn)
    return found if isinstance(found, TrainStep) else None


class _Parts(NamedTuple):
    """What a caller calls their parameters: the arrays that are trained, and the others."""

    trained: Params
    nesting: Nesting
    rest: list[Any]
    joined: Callable[[Params, list[Any]], Any]
    rest_of: Callable[[Any], list[Any]]  # of what was `joined`, once the loss has changed it


def _ways_to_part(params: Any) -> Iterator[_Parts]:
    """An NNX model's optimizer may have been made for its variables, for their bare arrays, or for the model itself."""
    if isinstance(params, nnx.Module):
        yield (parts := _of_nnx(params))
        bare = jax.tree.structure(nnx.map_state(lambda path, variable: 0, nnx.state(params, nnx.Param)))
        yield parts._replace(nesting=parts.nesting._replace(structure=bare))
    yield _of_pytree(params)


def _of_nnx(model: nnx.Module) -> _Parts:
    graph, (variables, others) = nnx.graphdef(model), nnx.state(model, nnx.Param, ...)
    trained, nesting = _by_name(variables)
    rest, rebuild = split_arrays(others)

    def joined(trained: Params, rest: list[Any]) -> nnx.Module:
        return nnx.merge(graph, nesting.nested(trained), rebuild(rest))

    return _Parts(trained, nesting, rest, joined, lambda model: split_arrays(nnx.state(model, nnx.Param, ...)[1])[0])


def _of_pytree(tree: Any) -> _Parts:
    def is_trained(leaf: Any) -> bool:
        return is_array(leaf) and is_float(leaf)

    trained, nesting = _by_name(jax.tree.map(lambda leaf: leaf if is_trained(leaf) else None, tree))
    leaves, structure = jax.tree.flatten(tree)

    def joined(trained: Params, rest: list[Any]) -> Any:
        weights = (trained[name] for name in nesting.names)
        return jax.tree.unflatten(structure, [next(weights) if is_trained(leaf) else leaf for leaf in leaves])

    return _Parts(trained, nesting, [], joined, lambda tree: [])


def _by_name(tree: Any) -> tuple[Params, Nesting]:
    leaves, structure = jax.tree.flatten_with_path(tree)
    name = naming((path for path, _ in leaves), parameter_name)
    named = {name(path): jnp.asarray(leaf) for path, leaf in leaves}
    return named, Nesting(structure, tuple(named))


def _is_laid_out_alike(tree: Any, other: Any) -> bool:
    def layout(tree: Any) -> Any:
        leaves, structure = jax.tree.flatten(tree)
        return structure, list(map(np.shape, leaves))

    return layout(tree) == layout(other)


def _check(case: Case, regime: Regime) -> None:
    """As `autocast` checks any function."""
    survey, (step, arguments) = Survey(regime), case.as_function()
    arrays, rebuild = split_arrays(arguments)
    walker = walker_for(regime, intercept=survey)
    jax.eval_shape(lambda arrays: walker.call(step, *rebuild(arrays)), arrays)
    survey.check_rules()
    warn(survey.about_uncovered())


def _no_narrower(stored: jax.Array, given: jax.Array) -> jax.Array:
    """A loop keeps its dtypes. The values are still those of the regime's formats."""
    return stored.astype(jnp.promote_types(stored.dtype, given.dtype)) if is_float(stored) else stored


def _carried(moments: Any, state: TrainState) -> Any:
    added = (state.rounding_key, state.compensation, state.history)
    if isinstance(state.scale, DynamicLossScale) or any(part is not None for part in added):
        return RegimeState(moments, state.step, state.scale, *added)
    return moments
