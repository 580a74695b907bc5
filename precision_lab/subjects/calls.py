"""A function of the caller's own, with its arguments, run under regimes."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from precision_lab.analysis.outputs import Outputs, StatePath
from precision_lab.errors import InputError
from precision_lab.numerics.dtypes import cast, is_float, is_prng_key
from precision_lab.numerics.regime import Regime
from precision_lab.numerics.sites import ROLES
from precision_lab.subjects.padding import Padding
from precision_lab.transforms.autocast import as_output, call_stored, walker_for, with_float64_for
from precision_lab.transforms.counterfactuals import uncast
from precision_lab.transforms.modules import as_if_built_in, named_leaves, with_scoped_modules
from precision_lab.transforms.probes import Probe, Trace
from precision_lab.transforms.state import named_floats, with_updates
from precision_lab.transforms.walker import Interceptor, Piecewise, Walker, split_arrays


@dataclasses.dataclass(frozen=True)
class Call:
    """If `as_written`, narrow arguments are traced as they are, and otherwise as FP32."""

    fn: Callable[..., Any]
    arrays: Sequence[Any]
    rebuild: Callable[[Sequence[Any]], Any]
    as_written: bool
    execute: Callable[[Callable[..., Any], Sequence[Any]], Any] = dataclasses.field(default_factory=Piecewise)
    ignores_casts: bool = False  # its own to narrow types, under any regime
    padding: Padding = Padding()  # noqa: RUF009 (frozen)
    guesses: tuple[str, ...] = ROLES  # the roles that a name may give
    # Interceptors of its own: those that change how an operation is computed, and those that change what it reads.
    beneath: Callable[[Regime], Sequence[Interceptor]] = lambda regime: ()
    around: Sequence[Interceptor] = ()

    leaves_loss_unscaled: ClassVar[bool] = True

    @classmethod
    def of(
        cls, fn: Callable[..., Any], args: Sequence[Any], *, as_written: bool = False, stateful: bool = True
    ) -> "Call":
        """If `stateful`, the floats that it writes to an NNX model are outputs too. The model stays as it was."""
        fn, args = with_scoped_modules(fn, args)
        arrays, rebuild = split_arrays(args)
        updating, has_x64 = with_updates(fn, (args, {})), jax.enable_x64.value

        def traced(*args: Any) -> Any:  # where a regime turns float64 on, JAX would draw other random numbers
            with jax.enable_x64(has_x64):
                results, changes = updating(*args)
            return results, named_floats(changes) if stateful else {}

        return cls(traced, jax.device_put(arrays), rebuild, as_written)

    def cast_to(self, dtype: Any) -> "Call":
        """The same function, as written, on float arguments of that dtype."""
        fn = quietly(lambda *args: self.fn(*as_if_built_in(dtype, args)))
        return dataclasses.replace(self, fn=fn, arrays=[cast(x, dtype) for x in self.arrays], as_written=True)

    def rounded_to(self, dtype: Any) -> "Call":
        """The same function, on float arguments that have been through that dtype."""
        return dataclasses.replace(self, arrays=[cast(cast(x, dtype), x.dtype) for x in self.arrays])

    def outputs(self, regime: Regime, *interceptors: Interceptor | None) -> Outputs:
        results, state = self._run(regime, lambda arrays: self._evaluate(regime, arrays, interceptors))
        if not (outputs := {name: _on_host(y) for name, y in by_path(results, state).items()}):
            raise InputError("The function returns nothing to compare.")
        return self.padding.left_out(outputs)

    def trace(self, regime: Regime, *interceptors: Interceptor) -> Trace:
        probe = Probe(regime)

        def probed(arrays: Sequence[Any]) -> list[Any]:
            self._evaluate(regime, arrays, [*interceptors, probe])
            return probe.readings()

        return probe.trace(self._run(regime, probed))

    def show(self, regime: Regime, *interceptors: Interceptor) -> None:
        """Takes `interceptors` through the function. Nothing is computed."""
        with with_float64_for(regime):
            jax.eval_shape(lambda arrays: self._evaluate(regime, arrays, interceptors), self.arrays)

    def _run(self, regime: Regime, program: Callable[..., Any]) -> Any:
        with with_float64_for(regime):
            return self.execute(program, self.arrays)

    def _evaluate(self, regime: Regime, arrays: Sequence[Any], interceptors: Sequence[Interceptor | None]) -> Any:
        with np.errstate(over="ignore"):  # JAX casts constants in NumPy, and an overflow is the audit's to report
            results = call_stored(self._walker(regime, interceptors), regime, self.fn, self.rebuild(arrays), {})
        return as_output(results, regime)

    def _walker(self, regime: Regime, interceptors: Sequence[Interceptor | None], base: Walker | None = None) -> Walker:
        options: dict[str, Any] = {"as_written": self.as_written, "undoes_casts": True, "guesses": self.guesses}
        innermost = [uncast(regime) if self.ignores_casts else None, *self.beneath(regime)]
        walker = dataclasses.replace(base or walker_for(regime), **options)
        return walker.through(*innermost, *interceptors, *self.around)


def quietly(fn: Callable[..., Any]) -> Callable[..., Any]:
    """For a call that the caller did not make, and is not to be warned about."""

    def call(*args: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):
            return fn(*args)

    return call


def by_path(results: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    """What the `fn` of a `Call` returns, and then what it writes to a model."""
    return {**named_leaves(results), **{StatePath(f"state {name}"): y for name, y in state.items()}}


def named(results: Any) -> Outputs:
    return {name: _on_host(y) for name, y in named_leaves(results).items()}


def _on_host(y: jax.Array) -> np.ndarray:
    if is_prng_key(y):
        return np.asarray(jax.random.key_data(y))
    return np.asarray(y, np.float64 if is_float(y) else np.complex128 if jnp.iscomplexobj(y) else None)
