"""The state of NNX objects. A transformation works on copies, so what a function changes has to be carried back."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import errors, nnx

from precision_lab.devices import compiler
from precision_lab.errors import InputError
from precision_lab.numerics.dtypes import is_float
from precision_lab.numerics.policy import cast_floats
from precision_lab.transforms.equinox_modules import hide_settings, show_settings
from precision_lab.transforms.modules import dotted, naming


def with_updates(fn: Callable[..., Any], like: Any) -> Callable[..., tuple[Any, Any]]:
    """`fn`, which now also returns the variables that it changed or made. `like` is its `(args, kwargs)`."""
    # JAX copies a variable once for each place that holds it, and two dropouts would then draw one mask.
    identities = list(map(id, jax.tree.leaves(like, is_leaf=_is_variable)))

    def updating(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=_is_variable)
        first: dict[int, Any] = {}
        shared = [first.setdefault(key, x) if _is_variable(x) else x for key, x in zip(identities, leaves, strict=True)]
        args, kwargs = jax.tree.unflatten(structure, shared)
        changes = _watch((args, kwargs))
        try:
            return fn(*args, **kwargs), nnx.from_flat_state(changes())
        except errors.TraceContextError:
            raise InputError("The function changes an NNX model that it closes over. Pass it as an argument.") from None

    return updating


def named_floats(changes: Any) -> dict[str, jax.Array]:
    """The float arrays among what `with_updates` returned, by the number of their model and their path in it."""
    variables = dict(nnx.to_flat_state(changes))
    name_of = naming(variables)
    arrays = {name_of(path): _array_of(variable) for path, variable in variables.items()}
    return {name: x for name, x in arrays.items() if isinstance(x, jax.Array) and is_float(x)}


def update(tree: Any, changes: Any) -> None:
    """Writes what `with_updates` returned to the objects in `tree`, each variable in the dtype that it had."""
    if not jax.tree.leaves(changes):
        return
    before = dict(nnx.to_flat_state(nnx.state(nodes := _nodes(tree))))
    updates = []
    for path, variable in nnx.to_flat_state(changes):
        is_array = isinstance(old := _array_of(before.get(path)), jax.Array)
        updates.append((path, cast_floats(variable, old.dtype) if is_array and is_float(old) else variable))
    try:
        nnx.update(nodes, nnx.from_flat_state(updates))
    except errors.TraceContextError:
        raise InputError(
            "The model changes its state, such as batch statistics or dropout's counter, and cannot under a jit that "
            "closes over it. Call model.eval() first, or pass the model to the jitted function and return it."
        ) from None


def jit(fn: Callable[..., Any], **jit_options: Any) -> Any:
    """`jax.jit`, with compiler options under which every rounding in `fn` takes place.

    It must be the outermost transformation, as XLA takes options for whole programs only. The
    options are chosen at the first call, by running canaries on the default device. Like `jax.jit`,
    it works on a copy of an NNX model, and it warns if `fn` changes that copy and does not return it.
    Of an Equinox module it traces only the arrays.

    >>> import jax.numpy as jnp
    >>> float(jit(lambda x: (x + 1) + 1)(jnp.full(4096, 2048, jnp.float16))[0])
    2048.0
    """

    @functools.wraps(fn, updated=())
    def watched(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _each(show_settings, args, kwargs)
        changes = _watch((args, kwargs))
        results = fn(*args, **kwargs)
        returned = set(map(id, jax.tree.leaves(results)))
        if lost := [path for path, variable in changes() if not returned >= set(map(id, jax.tree.leaves(variable)))]:
            name = dotted(lost[0][1:])
            warnings.warn(
                f"The update to {name} is lost under jit. Return the model, and keep what is returned.", stacklevel=2
            )
        return hide_settings(results)

    strict = compiler.jit(watched, **jit_options)

    def call(entry: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _each(hide_settings, args, kwargs)
        return entry(*args, **kwargs)

    @functools.wraps(fn, updated=())
    def jitted(*args: Any, **kwargs: Any) -> Any:
        return show_settings(call(strict, *args, **kwargs))

    jitted.lower = functools.partial(call, strict.lower)  # type: ignore[attr-defined]
    return jitted


def _each(change: Callable[[Any], Any], args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return tuple(map(change, args)), {name: change(arg) for name, arg in kwargs.items()}


def _watch(tree: Any) -> Callable[[], list[tuple[Any, Any]]]:
    """A function that lists the variables in `tree` which hold other arrays than they do now."""
    nodes = _nodes(tree)

    def variables() -> Sequence[tuple[Any, Any]]:
        return nnx.to_flat_state(nnx.state(nodes)) if nodes else []

    before = {path: jax.tree.leaves(variable) for path, variable in variables()}
    return lambda: [
        (path, variable)
        for path, variable in variables()
        if list(map(id, jax.tree.leaves(variable))) != list(map(id, before.get(path, ())))
    ]


def _array_of(leaf: Any) -> Any:
    """An attribute may hold an array with no variable around it."""
    return leaf.get_value() if _is_variable(leaf) else leaf


def _nodes(tree: Any) -> list[Any]:
    return list(filter(_is_stateful, jax.tree.leaves(tree, is_leaf=_is_stateful)))


def _is_stateful(node: Any) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)
